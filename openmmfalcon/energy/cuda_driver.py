"""Compiles, loads and launches CUDA kernels through NVIDIA's `cuda-bindings`, with the NVRTC that torch brings."""

import ctypes
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from openmmfalcon.errors import FalconError


def compile_kernel(source: str, capability: tuple[int, int]) -> bytes:
    """Machine code for GPUs of this compute capability. Unlike PTX, it loads on a driver older than the compiler."""
    nvrtc = _bindings("nvrtc")
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"stage.cu", 0, [], [])
    try:
        # The defaults keep subnormal numbers, exact division and square roots, and the accurate functions.
        options = [b"--gpu-architecture=sm_%d%d" % capability]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise FalconError(f"NVRTC gave {status.name}: {' '.join(log[:-1].decode().split())}")
        code = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, code)
        return bytes(code)
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


@cache
def load_kernel(source: str, name: str, device: torch.device) -> Any:
    """The function of this name, which stays loaded on the GPU for the life of the process."""
    code = compile_kernel(source, torch.cuda.get_device_capability(device))
    with _driver_for(device) as driver:
        return _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, code), name.encode())


def launch(kernel: Any, device: torch.device, blocks: int, threads: int, arguments: Sequence[Tensor | int]) -> None:
    """Queues the kernel on torch's current stream. Tensors are passed as pointers, and numbers as `unsigned`."""
    values = tuple(each.data_ptr() if isinstance(each, Tensor) else each for each in arguments)
    types = tuple(ctypes.c_void_p if isinstance(each, Tensor) else ctypes.c_uint for each in arguments)
    with _driver_for(device) as driver:
        stream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
        _call(driver.cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, (values, types), 0)


@contextmanager
def _driver_for(device: torch.device) -> Iterator[Any]:
    """Makes torch's CUDA context current: a new thread has none, and another GPU's may be in use."""
    driver = _bindings("driver")
    _call(driver.cuCtxPushCurrent, _primary_context(device))
    try:
        yield driver
    finally:
        _call(driver.cuCtxPopCurrent)


@cache
def _primary_context(device: torch.device) -> Any:
    driver = _bindings("driver")
    _call(driver.cuInit, 0)
    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device.index))


def _bindings(module: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{module}")
    except ImportError as error:
        major = str(torch.version.cuda).partition(".")[0]
        raise FalconError(f'cuda-bindings is missing. Run: pip install "cuda-bindings=={major}.*"') from error


def _call(function: Any, *arguments: Any) -> Any:
    """Every function of the bindings returns a status, which is zero for success, and then any result."""
    status, *results = function(*arguments)
    if status.value:
        raise FalconError(f"CUDA's {function.__name__} gave {status.name}.")
    return results[0] if results else None
