"""The compiled forces of a System, evaluated across conformations."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import openmm
import torch

from openmmfalcon.energy import _native
from openmmfalcon.energy.assembler import assemble
from openmmfalcon.energy.derivatives import gradient
from openmmfalcon.energy.expression import Node, NoKernelError
from openmmfalcon.energy.lowering import lower
from openmmfalcon.energy.stage import Scope, Stage, plain
from openmmfalcon.energy.virtual_sites import VirtualSites
from openmmfalcon.errors import FalconError

# Energies (B,) in float64 and, if they were asked for, forces (B, N, 3).
Scores = tuple[np.ndarray, np.ndarray | None]


class Kernels:
    """Programs for as many of the given forces as can have one. They are not checked here."""

    def __init__(self, system: openmm.System, forces: Iterable[int], parameters: Mapping[str, float]) -> None:
        self.instruction_set = _native.INSTRUCTION_SETS[0]
        self._particles = system.getNumParticles()
        masses = np.array([plain(system.getParticleMass(i)) for i in range(self._particles)])
        free_slots = itertools.count(_native.POSITION_SLOT + 3 * self._particles)
        lowered = {}
        self._sites = None
        # A virtual site that only OpenMM can place leaves every force to it.
        with contextlib.suppress(FalconError):
            self._sites = VirtualSites(system)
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

    def evaluate(self, forces: Iterable[int], positions: np.ndarray, with_forces: bool, threads: int) -> Scores:
        """The sum of these forces at (B, N, 3) positions. Forces on virtual sites are passed on to their parents."""
        stages = [stage for index in forces for stage in self._programs[index][with_forces]]

        def run(placed: np.ndarray) -> Scores:
            return _native.run_stages(
                stages, self._particles, self._slots, placed, with_forces, threads, self.instruction_set
            )

        if self._sites is None or not self._sites.count:
            return run(positions)
        with torch.inference_mode(False), torch.set_grad_enabled(with_forces):
            given = torch.tensor(positions, requires_grad=with_forces)
            placed = self._sites(given)
            energies, on_all = run(placed.detach().numpy())
            if on_all is None:
                return energies, None
            return energies, torch.autograd.grad(placed, given, torch.from_numpy(on_all))[0].numpy()

    def _compile(self, stages: list[Stage]) -> tuple[list[_native.Stage], list[_native.Stage]]:
        """One force's program for energies, and its program for energies and forces.

        The second finds the intermediate values, then runs the stages backwards to differentiate them. Nothing reads
        the energy, so a stage that adds only to that needs no forward run: it shares the work with its derivatives.
        """
        energies, forwards, backwards = [], [], []
        for stage in stages:
            energies.append(assemble(stage.terms, stage.outputs))
            seeds = [(value, self._adjoint(slot)) for slot, value in stage.outputs]
            outputs = [(self._adjoint(slot), value) for slot, value in gradient(seeds).items()]
            if all(seed.is_constant for _, seed in seeds):
                outputs += stage.outputs
            else:
                forwards.append(energies[-1])
            backwards.append(assemble(stage.terms, outputs))
        return energies, forwards + backwards[::-1]

    def _adjoint(self, slot: Node) -> Node:
        """The derivative of the energy by a slot's value."""
        if (slot.data == _native.ENERGY_SLOT).all():
            return slot.graph.wrap(1.0)
        return slot.graph.slot(slot.data + self._slots)
