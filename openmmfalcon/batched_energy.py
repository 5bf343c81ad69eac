"""Energies and forces of many conformations at once."""

from typing import Any, Literal

import numpy as np
import openmm
import torch
from openmm import app, unit
from torch import Tensor

from openmmfalcon.arguments import whole_number
from openmmfalcon.energy.devices import resolve_device
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.snapshot import DEFAULT_TEMPERATURE, Snapshot, nanometres
from openmmfalcon.progress import notify

_COORDINATES_PER_PART = {"cpu": 2**22, "cuda": 2**25}  # 32 and 256 MiB of positions are converted at a time


class BatchedEnergy:
    """Scores batches of conformations, many times faster than a loop over a Context.

    Args:
        system: A System, Context or Simulation. The last two also supply global parameters and box vectors.
        energy: "auto" uses vector kernels for the forces that have one; "context" leaves every force to OpenMM.
        threads: How many to use. The default is `torch.get_num_threads()` at each call, or fewer if
            OPENMM_CPU_THREADS, the process's affinity or its CPU quota says so.
        device: Where the kernels run: "cpu", "cuda" or a GPU such as "cuda:1". The default is the GPU of a CUDA
            Context, and otherwise the CPU.
    """

    def __init__(
        self,
        system: openmm.System | openmm.Context | app.Simulation,
        *,
        energy: Literal["auto", "context"] = "auto",
        threads: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self._threads = None if threads is None else whole_number(threads, "threads")
        # Energies have no temperature, so an integrator at 0 K is no reason to refuse.
        self._snapshot = snapshot = Snapshot(system, temperature=DEFAULT_TEMPERATURE)
        if not snapshot.system.getNumParticles():
            raise FalconError("The System has no particles. Add them before making a BatchedEnergy.")
        self._device, note = resolve_device(device, snapshot.platform)
        if note:
            notify(note)
        self._scorer = Scorer(
            snapshot.system,
            parameters=snapshot.parameters,
            positions=snapshot.positions,
            mode=energy,
            platform=snapshot.platform,
        )
        self._random = np.random.default_rng(0)

    def __repr__(self) -> str:
        count = self._snapshot.system.getNumParticles()
        return f"<BatchedEnergy of {count} particles: {self._scorer.describe(self._device)}>"

    def energies(self, positions: Any) -> unit.Quantity:
        """(B,) potential energies of (B, N, 3) positions. A conformation that is not finite gets NaN."""
        return unit.Quantity(self._score(positions, with_forces=False), unit.kilojoule_per_mole)

    def forces(self, positions: Any) -> unit.Quantity:
        """(B, N, 3) forces. Those on virtual sites are passed on to their parents, and their own rows are zero."""
        return unit.Quantity(self._score(positions, with_forces=True), unit.kilojoule_per_mole / unit.nanometer)

    def _score(self, positions: Any, with_forces: bool) -> np.ndarray:
        """The forces, or else the energies."""
        batch = self._batch(positions)
        energies = np.empty(len(batch))
        result = np.empty(batch.shape) if with_forces else energies
        size = max(1, _COORDINATES_PER_PART[self._device.type] // (3 * batch.shape[1]))
        while True:
            in_use = self._scorer.describe(self._device)
            for rows in (slice(start, start + size) for start in range(0, len(batch), size)):
                part = self._part(batch, rows)
                if with_forces:
                    found, forces = self._scorer.energies_and_forces(part, self._threads)
                    result[rows] = forces.cpu().numpy()
                else:
                    found = self._scorer.energies(part, self._threads)
                energies[rows] = found.cpu().numpy()
            # Scoring again changes nothing unless a kernel has been retired meanwhile.
            if self._confirmed(batch, torch.from_numpy(energies)) or self._scorer.describe(self._device) == in_use:
                return result

    def _batch(self, positions: Any) -> Any:
        """An array, a Quantity of one or a tensor. Those are not copied whole, but converted by `_part`."""
        self._snapshot.check_unchanged()
        batch = positions if hasattr(positions, "shape") else nanometres(positions)
        count = self._snapshot.system.getNumParticles()
        if batch.shape[1:] != (count, 3):
            remedy = "Pass [positions] for one." if batch.shape == (count, 3) else "Include any virtual sites."
            raise FalconError(
                f"The System has {count} particles, so the positions must have shape (conformations, {count}, 3), "
                f"not {tuple(batch.shape)}. {remedy}"
            )
        return batch

    def _part(self, batch: Any, rows: slice | np.ndarray) -> Tensor:
        part = batch[rows].detach() if isinstance(batch, Tensor) else torch.from_numpy(nanometres(batch[rows]))
        return part.to(self._device, torch.float64)

    def _confirmed(self, batch: Any, energies: Tensor) -> bool:
        """Audits the lowest energy and a random one. A failure retires the kernel at fault."""
        if not len(batch):
            return True
        rows = np.unique([int(energies.nan_to_num(torch.inf).argmin()), self._random.integers(len(batch))])
        return self._scorer.audit(self._part(batch, rows), energies[rows])
