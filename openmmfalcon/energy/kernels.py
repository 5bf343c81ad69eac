"""The compiled forces of a System, evaluated across conformations."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import openmm
import torch
from torch import Tensor

from openmmfalcon.energy import _native
from openmmfalcon.energy.assembler import Program, assemble
from openmmfalcon.energy.derivatives import gradient
from openmmfalcon.energy.devices import CPU
from openmmfalcon.energy.expression import Node, NoKernelError
from openmmfalcon.energy.lowering import lower
from openmmfalcon.energy.stage import Scope, Stage, plain
from openmmfalcon.energy.virtual_sites import VirtualSites
from openmmfalcon.errors import FalconError

# Energies (B,) in float64 and, if they were asked for, forces (B, N, 3).
Scores = tuple[Tensor, Tensor | None]
_PAIRS_PER_CALL = 2**26  # about a quarter of a second: Ctrl-C is heard between native calls


class Kernels:
    """Programs for as many of the given forces as can have one, run on the CPU. They are not checked here."""

    device = CPU
    instruction_set = _native.INSTRUCTION_SETS[0]

    def __init__(self, system: openmm.System, forces: Iterable[int], parameters: Mapping[str, float]) -> None:
        self._particles = system.getNumParticles()
        masses = np.array([plain(system.getParticleMass(i)) for i in range(self._particles)])
        free_slots = itertools.count(_native.POSITION_SLOT + 3 * self._particles)
        lowered = {}
        self._sites = None
        # A virtual site that only OpenMM can place leaves every force to it.
        with contextlib.suppress(FalconError):
            with torch.inference_mode(False):
                self._sites = VirtualSites(system).to(self.device)
            for index in forces:
                scope = Scope(masses, free_slots, parameters)
                with contextlib.suppress(NoKernelError):
                    lower(system.getForce(index), scope)
                    lowered[index] = [stage for stage in scope.stages if stage.terms]
        self._slots = next(free_slots)
        self._programs = {index: self._compile(stages) for index, stages in lowered.items()}

    @property
    def forces(self) -> list[int]:
        """Indices in the System of the forces that have kernels."""
        return list(self._programs)

    def describe(self) -> str:
        return f"vector kernels ({self.instruction_set})"

    def batch_size(self, threads: int) -> int:
        """The most conformations to give `evaluate` at once."""
        return threads * max(512, _PAIRS_PER_CALL // self._particles**2)

    def evaluate(self, forces: Iterable[int], positions: Tensor, with_forces: bool, threads: int) -> Scores:
        """The sum of these forces at (B, N, 3) positions on `device`. Virtual sites pass their forces to parents."""
        stages = [stage for index in forces for stage in self._programs[index][with_forces]]
        if self._sites is None or not self._sites.count:
            return self._run(stages, positions, with_forces, threads)
        with torch.inference_mode(False), torch.set_grad_enabled(with_forces):
            # In double precision, which no setting for faster matrix products can lower.
            given = positions.to(torch.float64, copy=True).requires_grad_(with_forces)
            placed = self._sites(given)
            energies, on_all = self._run(stages, placed.detach(), with_forces, threads)
            if on_all is None:
                return energies, None
            return energies, torch.autograd.grad((placed * on_all).sum(), given)[0].to(positions.dtype)

    def _load(self, program: Program) -> Any:
        """The program in the form that `_run` takes."""
        return _native.Stage(*program)

    def _run(self, stages: list[Any], positions: Tensor, with_forces: bool, threads: int) -> Scores:
        batch = positions.contiguous().numpy()
        energies, forces = _native.run_stages(
            stages, self._particles, self._slots, batch, with_forces, threads, self.instruction_set
        )
        return torch.from_numpy(energies), None if forces is None else torch.from_numpy(forces)

    def _compile(self, stages: list[Stage]) -> tuple[list[Any], list[Any]]:
        """One force's program for energies, and its program for energies and forces.

        The second finds the intermediate values, then runs the stages backwards to differentiate them. Nothing reads
        the energy, so a stage that adds only to that needs no forward run: it shares the work with its derivatives.
        """
        energies, forwards, backwards = [], [], []
        for stage in stages:
            energies.append(self._load(assemble(stage.terms, stage.outputs)))
            seeds = [(value, self._adjoint(slot)) for slot, value in stage.outputs]
            outputs = [(self._adjoint(slot), value) for slot, value in gradient(seeds).items()]
            if all(seed.is_constant for _, seed in seeds):
                outputs += stage.outputs
            else:
                forwards.append(energies[-1])
            backwards.append(self._load(assemble(stage.terms, outputs)))
        return energies, forwards + backwards[::-1]

    def _adjoint(self, slot: Node) -> Node:
        """The derivative of the energy by a slot's value."""
        if (slot.data == _native.ENERGY_SLOT).all():
            return slot.graph.wrap(1.0)
        return slot.graph.slot(slot.data + self._slots)
