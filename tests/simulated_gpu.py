"""A stand-in for a CUDA GPU, and a `device` fixture that runs a test on the CPU, on that, and on any real GPU.

NVRTC compiles each kernel, and the host's compiler builds the same source to run in its place. Tensors stay in main
memory, but they say that they are on the GPU and refuse what a GPU's refuse, such as meeting a CPU tensor.
PYTEST_DONT_REWRITE, since tests also import this plugin.
"""

import ctypes
import os
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from openmmfalcon.energy import cuda_driver
from openmmfalcon.energy.devices import CPU

GPU = torch.device("cuda", 0)
STREAM = 1234
WAITING = ("numpy", "item", "tolist", "__bool__", "__int__", "__float__", "unique", "nonzero")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SHIM = """
#define __global__
#define __device__
#define __launch_bounds__(threads)
extern "C" float sqrtf(float), fabsf(float), floorf(float), expf(float), logf(float), sinf(float), cosf(float),
    tanhf(float), erff(float), erfcf(float), powf(float, float), atan2f(float, float), fminf(float, float),
    fmaxf(float, float);
static struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
%s
extern "C" void launch(unsigned blocks, unsigned threads, float* work, double* energies, const unsigned* slots,
                       const float* constants, const float* values, unsigned terms, unsigned table_size) {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
            stage(work, energies, slots, constants, values, terms, table_size);
}
"""
compile_kernel = cuda_driver.compile_kernel


@cache
def compile_twice(source, capability):
    assert compile_kernel(source, capability).startswith(b"\x7fELF")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "stage.so"
        command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-nostdlib", "-xc++", "-", "-o", library, "-lm"]
        subprocess.run(command, input=SHIM % source, text=True, check=True)
        return ctypes.CDLL(str(library))


def patch_driver(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver")
    contexts = []

    def get_function(module, name):
        assert contexts and hasattr(module, name.decode())
        return module.launch

    def launch(kernel, blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, parameters, extra):
        assert contexts and (grid_y, grid_z, block_y, block_z, shared, int(stream), extra) == (1, 1, 1, 1, 0, STREAM, 0)
        assert blocks > 0
        kernel(blocks, threads, *(kind(value) for value, kind in zip(*parameters, strict=True)))

    functions = dict.fromkeys(["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuModuleLoadData"], lambda x: x)
    functions |= {"cuCtxPushCurrent": contexts.append, "cuCtxPopCurrent": contexts.pop}
    for name, function in (functions | {"cuModuleGetFunction": get_function, "cuLaunchKernel": launch}).items():
        monkeypatch.setattr(driver, name, lambda *given, run=function: (driver.CUresult.CUDA_SUCCESS, run(*given)))
    monkeypatch.setattr(cuda_driver, "compile_kernel", compile_twice)
    return contexts


def forget_loaded_kernels():
    """A real GPU and the simulated one must not find each other's."""
    cuda_driver.load_kernel.cache_clear()
    cuda_driver._primary_context.cache_clear()


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def patch_torch(monkeypatch):
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (9, 0)}
    answers |= {"get_device_name": "simulated", "current_stream": SimpleNamespace(cuda_stream=STREAM)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def storage_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_gpu(value):
    return isinstance(value, Tensor) and getattr(storage_of(value), "on_gpu", False)


def leaves(items):
    return [leaf for item in items for leaf in (leaves(item) if isinstance(item, list | tuple) else [item])]


class SimulatedTensors(TorchFunctionMode):
    """`waits` counts the times that the host would have waited for the GPU."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and function.__self__ is Tensor.device and is_on_gpu(args[0]):
            return GPU
        if name in ("_parse_to", "device", "_has_compatible_shallow_copy_type", "__set__", "copy_"):
            return function(*args, **kwargs)
        given = leaves([*args, *kwargs.values()])
        tensors = [x for x in given if isinstance(x, Tensor)]
        named = [CPU] if name == "cpu" else [x for x in given if isinstance(x, torch.device)]
        if name == "to":  # to the device of any second tensor
            tensors, named = tensors[:1], named + [GPU if is_on_gpu(x) else CPU for x in tensors[1:]]
        from_gpu = any(map(is_on_gpu, tensors))
        to_gpu = named[0].type == "cuda" if named else from_gpu
        if from_gpu:
            assert name not in ("numpy", "__array__") or kwargs.get("force"), "NumPy was given a GPU's tensor"
            self.waits += not to_gpu or name in WAITING
            # A GPU's tensor may have its indices on the CPU.
            operands = [args[0], *args[2:]] if name in ("__getitem__", "__setitem__") else tensors
            assert all(is_on_gpu(x) for x in operands if isinstance(x, Tensor) and x.ndim), f"{name} mixed devices"
        assert name != "data_ptr" or from_gpu, "a kernel was given a tensor on the CPU"
        if generator := kwargs.get("generator"):
            assert (generator.device.type == "cuda") == to_gpu, f"{name} had another device's generator"
        result = function(
            *(CPU if isinstance(x, torch.device) else x for x in args),
            **{key: CPU if isinstance(x, torch.device) else x for key, x in kwargs.items()},
        )
        if to_gpu != from_gpu and isinstance(result, Tensor) and (tensors or name == "as_tensor"):
            result = result.clone()
        for tensor in leaves([result]) if to_gpu else ():
            if isinstance(tensor, Tensor):
                storage_of(tensor).on_gpu = True
        return result

    def run_thread(self, thread, run=threading.Thread.run):
        """A mode holds only on the threads that enter it."""
        with self:
            run(thread)


@pytest.fixture
def simulated_gpu(monkeypatch):
    contexts = patch_driver(monkeypatch)
    patch_torch(monkeypatch)
    forget_loaded_kernels()
    with SimulatedTensors() as tensors:
        monkeypatch.setattr(threading.Thread, "run", lambda thread: tensors.run_thread(thread))
        yield tensors
    forget_loaded_kernels()
    assert not contexts


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated_gpu")
    return CPU if request.param == "cpu" else GPU
