"""Energies and forces of many conformations at once."""

from numbers import Integral
from typing import Any, Literal

import numpy as np
import openmm
import torch
from openmm import app, unit
from torch import Tensor

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.snapshot import DEFAULT_TEMPERATURE, Snapshot, nanometres


class BatchedEnergy:
    """Scores batches of conformations, many times faster than a loop over a Context.

    Args:
        system: A System, Context or Simulation. The last two also supply global parameters and box vectors.
        energy: "auto" uses vector kernels for the forces that have one; "context" leaves every force to OpenMM.
        threads: How many to use. The default is `torch.get_num_threads()` at each call.
    """

    def __init__(
        self,
        system: openmm.System | openmm.Context | app.Simulation,
        *,
        energy: Literal["auto", "context"] = "auto",
        threads: int | None = None,
    ) -> None:
        if threads is not None and (isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 1):
            raise FalconError(f"threads must be a positive whole number or None, not {threads!r}.")
        self._threads = threads
        # Energies have no temperature, so an integrator at 0 K is no reason to refuse.
        self._snapshot = snapshot = Snapshot(system, temperature=DEFAULT_TEMPERATURE)
        if not snapshot.system.getNumParticles():
            raise FalconError("The System has no particles. Add them before making a BatchedEnergy.")
        source = system.context if isinstance(system, app.Simulation) else system
        if isinstance(source, openmm.Context):
            snapshot.system.setDefaultPeriodicBoxVectors(*source.getState().getPeriodicBoxVectors())
        self._scorer = Scorer(
            snapshot.system,
            parameters=snapshot.parameters,
            positions=snapshot.positions,
            mode=energy,
            platform=snapshot.platform,
        )
        self._random = np.random.default_rng(0)

    def __repr__(self) -> str:
        return f"<BatchedEnergy of {self._snapshot.system.getNumParticles()} particles: {self._scorer.describe()}>"

    def energies(self, positions: Any) -> unit.Quantity:
        """(B,) potential energies of (B, N, 3) positions. A conformation that is not finite gets NaN."""
        batch = self._batch(positions)
        while True:
            energies = self._scorer.energies(batch, self._threads)
            if self._confirmed(batch, energies):
                return unit.Quantity(energies.numpy(), unit.kilojoule_per_mole)

    def forces(self, positions: Any) -> unit.Quantity:
        """(B, N, 3) forces. Those on virtual sites are passed on to their parents, and their own rows are zero."""
        batch = self._batch(positions)
        while True:
            energies, forces = self._scorer.energies_and_forces(batch, self._threads)
            if self._confirmed(batch, energies):
                return unit.Quantity(forces.numpy(), unit.kilojoule_per_mole / unit.nanometer)

    def _batch(self, positions: Any) -> Tensor:
        self._snapshot.check_unchanged()
        array = nanometres(positions.detach().cpu() if isinstance(positions, Tensor) else positions)
        count = self._snapshot.system.getNumParticles()
        if array.shape[1:] != (count, 3):
            remedy = "Pass [positions] for one." if array.shape == (count, 3) else "Include any virtual sites."
            raise FalconError(
                f"The System has {count} particles, so the positions must have shape (conformations, {count}, 3), "
                f"not {array.shape}. {remedy}"
            )
        return torch.from_numpy(array)

    def _confirmed(self, batch: Tensor, energies: Tensor) -> bool:
        """Audits the lowest energy and a random one. A failure retires the kernel at fault."""
        if not len(batch):
            return True
        rows = np.unique([int(energies.nan_to_num(torch.inf).argmin()), self._random.integers(len(batch))])
        return self._scorer.audit(batch[rows], energies[rows])
