"""The kernels on a CUDA GPU: the CPU's programs, each compiled to a kernel with one conformation to a thread."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import openmm
import torch
from torch import Tensor

from openmmfalcon.energy import _native
from openmmfalcon.energy.assembler import Program
from openmmfalcon.energy.cuda_driver import launch, load_kernel
from openmmfalcon.energy.cuda_source import BLOCK_THREADS, KERNEL_NAME, cuda_source
from openmmfalcon.energy.kernels import Kernels, Scores

_MOST_WORK = 2**27  # floats of scratch in one call: 512 MiB, well within the kernels' 32-bit indices


class _Stage(NamedTuple):
    kernel: Any
    arguments: list[Tensor | int]  # those after the scratch and the energies


class CudaKernels(Kernels):
    """Raises `FalconError` or `RuntimeError` if the kernels cannot be compiled or loaded."""

    def __init__(
        self, system: openmm.System, forces: Iterable[int], parameters: Mapping[str, float], device: torch.device
    ) -> None:
        self.device = device
        super().__init__(system, forces, parameters)

    def describe(self) -> str:
        return f"CUDA kernels ({self.device}, {torch.cuda.get_device_name(self.device)})"

    def batch_size(self, threads: int) -> int:
        return BLOCK_THREADS * max(1, _MOST_WORK // (2 * self._slots * BLOCK_THREADS))

    def _load(self, program: Program) -> _Stage:
        arrays = (program.slots.view(np.int32), program.constants, program.table)
        return _Stage(
            load_kernel(cuda_source(program), KERNEL_NAME, self.device),
            [*(torch.from_numpy(array).to(self.device) for array in arrays), len(program.slots), len(program.table)],
        )

    def _run(self, stages: list[_Stage], positions: Tensor, with_forces: bool, threads: int) -> Scores:
        """Fills and reads the slots as cpp/kernel.cpp does. Nothing here waits for the GPU."""
        count, first, width = len(positions), _native.POSITION_SLOT, 3 * self._particles
        # Whole blocks keep the rows aligned and spare the kernels a test of their bounds.
        blocks = max(1, -(-count // BLOCK_THREADS))
        work = positions.new_zeros(((1 + with_forces) * self._slots, blocks * BLOCK_THREADS), dtype=torch.float32)
        origin = positions[:, self._particles // 2]
        work[_native.ORIGIN_SLOT : _native.ORIGIN_SLOT + 3, :count] = origin.T
        work[first : first + width, :count] = (positions - origin[:, None]).reshape(count, width).T
        # A cutoff would hide a coordinate that is not finite. This sum is NaN for those, and otherwise zero.
        energies = (0 * work[first : first + width]).sum(0).double()
        for stage in stages:
            launch(stage.kernel, self.device, blocks, BLOCK_THREADS, [work, energies, *stage.arguments])
        energies = energies[:count]
        if not with_forces:
            return energies, None
        gradient = work[self._slots + first : self._slots + first + width, :count]
        forces = gradient.neg_().masked_fill_(energies.isnan(), torch.nan).T.reshape(positions.shape)
        return energies, forces.to(positions.dtype, copy=True, memory_format=torch.contiguous_format)
