"""Batched energies and forces: from kernels where the Context confirms them, and otherwise from Contexts."""

import copy
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import openmm
import torch
from torch import Tensor

from openmmfalcon.arguments import check_choice
from openmmfalcon.energy.checking import Verdict, compare, repeats, sample_rows
from openmmfalcon.energy.contexts import (
    ENERGY_FREE_FORCES,
    REFERENCE,
    Arrays,
    ContextPool,
    Platform,
    checking_platform,
    is_gpu,
)
from openmmfalcon.energy.cuda_kernels import CudaKernels
from openmmfalcon.energy.devices import CPU
from openmmfalcon.energy.kernels import Kernels, Scores
from openmmfalcon.energy.lowering import may_have_kernel
from openmmfalcon.errors import FalconError
from openmmfalcon.machine import allowed_threads
from openmmfalcon.progress import notify

_CHECKED_ROWS = 2
_AUDITED_ROWS = 16
_JITTER = 0.002  # nm: enough to leave an energy minimum or a symmetric geometry, where errors hide or forces jump


class _Split(NamedTuple):
    """Who scores which force. It is replaced whole, so a call on another thread never sees half a change."""

    fast: list[int]
    slow: list[int]
    authority: ContextPool | None  # the Reference platform, for the fast forces
    gpu_authority: ContextPool | None  # the same, or with a CUDA Context that platform
    remainder: ContextPool | None  # the fastest platform, for the slow ones

    def authority_over(self, kernels: Kernels) -> ContextPool | None:
        """What checks these kernels, and redoes the energies that overflow them."""
        return self.authority if kernels.device == CPU else self.gpu_authority


class Scorer:
    """Scores (B, N, 3) tensors in nm, giving kJ/mol on the same device. Safe to call from several threads.

    A GPU's kernels are built when its first tensor comes. If they cannot be, or are wrong, the CPU's stand in.

    `positions` is a sound (N, 3) structure, round which the kernels are checked against the Context. Without one,
    they are checked on every batch until a batch holds a sound structure. `platform` is honoured if it is a GPU's.
    `demoted` lists the forces whose kernels are known to disagree. A pickled scorer is built and checked anew.
    """

    def __init__(
        self,
        system: openmm.System,
        *,
        parameters: Mapping[str, float] | None = None,
        positions: np.ndarray | None = None,
        mode: Literal["auto", "context"] = "auto",
        platform: Platform | None = None,
        demoted: Iterable[int] = (),
    ) -> None:
        check_choice(mode, "energy", ("auto", "context"))
        self._system = copy.deepcopy(system)
        self._parameters = dict(parameters or {})
        self._platform = platform if is_gpu(platform) else None
        self._lock = threading.Lock()
        self._mode = mode
        self._start = None if positions is None else np.array(positions, dtype=np.float64)
        self._demoted = list(demoted)
        fast = [i for i, force in enumerate(self._system.getForces()) if mode == "auto" and may_have_kernel(force)]
        fast = [i for i in fast if i not in self._demoted]
        self._split = self._divide(fast)
        if self._split.authority:
            self._split.authority.validate()
        self._kernels = Kernels(self._system, fast, self._parameters)
        if self._kernels.forces != fast:
            self._split = self._divide(self._kernels.forces)
        self._on_gpus: dict[torch.device, Kernels] = {}
        self._gpu_failures: dict[torch.device, str] = {}
        self._checked: set[Kernels] = set()
        if self._start is not None:
            self._checked_kernels(CPU)
            if self._split.remainder:
                self._split.remainder.evaluate(self._start[None], False, 1)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "system": self._system,
            "parameters": self._parameters,
            "positions": self._start,
            "mode": self._mode,
            "platform": self._platform,
            "demoted": list(self._demoted),
        }

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Scorer.__init__(self, **arguments)

    @property
    def vectorised(self) -> bool:
        """Whether no force needs the Context."""
        return not self._split.slow

    @property
    def context_seconds(self) -> float:
        """The measured time that the Context takes over one conformation's forces without a kernel."""
        remainder = self._split.remainder
        return remainder.seconds if remainder else 0.0

    def describe(self, device: torch.device = CPU) -> str:
        """What scores tensors on this device. It changes whenever any kernel is retired, on whichever device."""
        kernels = self._checked_kernels(device).describe()
        kernels += "".join(f", with the CPU in place of {gpu} ({why})" for gpu, why in self._gpu_failures.items())
        split = self._split
        if not split.remainder:
            return kernels
        context = f"OpenMM's {split.remainder.platform[0]} platform" if split.remainder.platform else "OpenMM"
        names = [
            type(self._system.getForce(i)).__name__ + (" (its kernel disagreed)" if i in self._demoted else "")
            for i in split.slow
        ]
        return f"{kernels}, and {context} for {', '.join(names)}" if split.fast or self._demoted else context

    def energies(self, positions: Tensor, threads: int | None = None, *, exact: bool = True) -> Tensor:
        """(B,) float64. If `exact`, the Context redoes conformations that overflow a kernel."""
        return self._score(positions, False, threads, exact)[0]

    def energies_and_forces(
        self, positions: Tensor, threads: int | None = None, *, exact: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Also the forces, in the dtype of the positions. Those on virtual sites are passed on to their parents."""
        energies, forces = self._score(positions, True, threads, exact)
        assert forces is not None
        return energies, forces

    def audit(self, positions: Tensor, energies: Tensor) -> bool:
        """Whether the Context confirms these energies. If not, score them again: the guilty kernels are now gone.

        Of more than 16 conformations, it takes the 8 lowest in energy and 8 evenly spaced ones. It checks the
        kernels of every device in use, since the tensors may have been moved after they were scored.
        """
        if not self._split.fast and not self._demoted:
            return True
        rows = sample_rows(energies.detach(), _AUDITED_ROWS)
        chosen = positions.detach()[rows.to(positions.device)].cpu()
        with self._lock:
            in_use = dict.fromkeys([self._kernels, *self._on_gpus.values()])
            if not all(self._judge(kernels, chosen.double().numpy(), False).agrees for kernels in in_use):
                return False
        # The energies may date from before a demotion. Scoring again helps only if the Context repeats itself.
        present = [self.energies(chosen.to(kernels.device), 1) for kernels in in_use]
        is_current = any(repeats(energies.detach()[rows], each) for each in present)
        return is_current or not repeats(self.energies(chosen, 1), present[0])

    def _score(self, positions: Tensor, with_forces: bool, threads: int | None, exact: bool) -> Scores:
        positions = positions.detach()
        threads = threads or allowed_threads()
        kernels = self._checked_kernels(positions.device, positions)
        split = self._split
        size = kernels.batch_size(threads)

        def score(part: Tensor) -> Scores:
            return _like(part, self._score_part(kernels, split, part.to(kernels.device), with_forces, threads, exact))

        if len(positions) <= size:
            return score(positions)
        energies = positions.new_empty(len(positions), dtype=torch.float64)
        forces = positions.new_empty(positions.shape) if with_forces else None
        for start in range(0, len(positions), size):
            rows = slice(start, start + size)
            _store((energies, forces), rows, score(positions[rows]))
        return energies, forces

    def _score_part(
        self, kernels: Kernels, split: _Split, batch: Tensor, with_forces: bool, threads: int, exact: bool
    ) -> Scores:
        def by_context(pool: ContextPool, rows: Tensor) -> Scores:
            return _like(rows, pool.evaluate(rows.cpu().numpy(), with_forces, threads))

        if split.remainder and not split.fast:
            return by_context(split.remainder, batch)
        energies, forces = kernels.evaluate(split.fast, batch, with_forces, threads)
        # OpenMM's GPU platforms sum forces in fixed point, which overflows in a clash before single precision does.
        authority = split.authority if with_forces else split.authority_over(kernels)
        if exact and authority:
            overflowed = ~(energies if forces is None else energies + forces.sum((1, 2))).isfinite()
            if overflowed.any():
                _store((energies, forces), overflowed, by_context(authority, batch[overflowed]))
        if split.remainder:
            other_energies, other_forces = by_context(split.remainder, batch)
            energies += other_energies
            if forces is not None and other_forces is not None:
                forces += other_forces
        return energies, forces

    def _checked_kernels(self, device: torch.device, batch: Tensor | None = None) -> Kernels:
        """The kernels for this device. Until they have passed, they are checked round the start and on each batch."""
        kernels = self._kernels_for(device)
        if kernels in self._checked or not self._split.fast:
            return kernels
        for candidates in (None if self._start is None else torch.from_numpy(self._start[None]), batch):
            with self._lock:
                if candidates is None or not len(candidates) or kernels in self._checked:
                    continue
                candidates = candidates[: kernels.batch_size(1)].to(kernels.device)
                rows = sample_rows(kernels.evaluate(self._split.fast, candidates, False, 1)[0], _CHECKED_ROWS)
                chosen = np.resize(candidates[rows].cpu().numpy(), (_CHECKED_ROWS, *candidates.shape[1:]))
                chosen = chosen + np.random.default_rng(0).normal(0.0, _JITTER, chosen.shape)
                verdict = self._judge(kernels, chosen, True)
                if verdict.agrees and verdict.conclusive:
                    self._checked.add(kernels)
            if not verdict.agrees:  # what is left, or what stands in, must pass too
                return self._checked_kernels(device, batch)
        return kernels

    def _kernels_for(self, device: torch.device) -> Kernels:
        if device.type != "cuda" or not self._split.fast:
            return self._kernels
        with self._lock:
            if device not in self._on_gpus:
                try:
                    self._on_gpus[device] = CudaKernels(self._system, self._split.fast, self._parameters, device)
                except (FalconError, RuntimeError) as error:
                    self._give_up(device, f"its kernels could not be built: {error}")
            return self._on_gpus[device]

    def _give_up(self, device: torch.device, reason: str) -> None:
        self._gpu_failures = self._gpu_failures | {device: reason}  # `describe` reads it without the lock
        self._on_gpus[device] = self._kernels
        notify(f"The CPU will score energies for {device}, because {reason}")

    def _judge(self, kernels: Kernels, positions: np.ndarray, with_forces: bool) -> Verdict:
        """Compares the kernels with the Context, and retires whatever is at fault. The caller holds the lock."""
        fast, reference, nearest = self._split.fast, self._split.authority, self._split.authority_over(kernels)
        if reference is None or nearest is None:
            return Verdict(agrees=True, conclusive=True)
        verdict = _compare(kernels, fast, positions, with_forces, nearest)
        if not verdict.agrees and nearest is not reference:
            # The tolerance rests on the forces, which a GPU's Context gets wrong in a clash.
            verdict = _compare(kernels, fast, positions, with_forces, reference)
        if verdict.agrees:
            return verdict
        if kernels is not self._kernels and _compare(self._kernels, fast, positions, with_forces, reference).agrees:
            self._give_up(kernels.device, "its kernels disagreed with the Context")
        else:
            self._demote(positions, with_forces)
        return verdict

    def _demote(self, positions: np.ndarray, with_forces: bool) -> None:
        """Hands the Context each force that disagrees by itself, or all of them if only their sum does."""
        fast = self._split.fast
        guilty = [
            index
            for index in fast
            if not _compare(self._kernels, [index], positions, with_forces, self._pool([index], REFERENCE)).agrees
        ] or fast
        self._demoted += guilty
        split = self._divide([index for index in fast if index not in guilty])
        assert split.remainder is not None
        split.remainder.evaluate(positions, False, 1)  # measures `context_seconds`
        self._split = split

    def _divide(self, fast: list[int]) -> _Split:
        slow = [i for i, force in enumerate(self._system.getForces()) if i not in fast and _has_energy(force)]
        authority = gpu_authority = self._pool(fast, REFERENCE) if fast else None
        if fast and (platform := checking_platform(self._platform)) != REFERENCE:
            gpu_authority = self._pool(fast, platform)
        return _Split(fast, slow, authority, gpu_authority, self._pool(slow, self._platform) if slow else None)

    def _pool(self, forces: list[int], platform: Platform | None) -> ContextPool:
        return ContextPool(self._system, forces, self._parameters, platform)


def _has_energy(force: openmm.Force) -> bool:
    name = type(force).__name__
    return name not in ENERGY_FREE_FORCES and not name.endswith("Barostat")


def _compare(
    kernels: Kernels, forces: list[int], positions: np.ndarray, with_forces: bool, pool: ContextPool
) -> Verdict:
    energies, found = kernels.evaluate(forces, torch.from_numpy(positions).to(kernels.device), with_forces, 1)
    arrays = energies.cpu().numpy(), None if found is None else found.cpu().numpy()
    return compare(positions, arrays, pool.evaluate(positions, True, 1))


def _like(positions: Tensor, scores: Scores | Arrays) -> Scores:
    """The scores on the device of these positions, and the forces in their dtype."""
    energies, forces = scores
    energies = torch.as_tensor(energies, device=positions.device)
    return energies, None if forces is None else torch.as_tensor(forces, dtype=positions.dtype, device=positions.device)


def _store(scores: Scores, rows: slice | Tensor, part: Scores) -> None:
    for whole, values in zip(scores, part, strict=True):
        if whole is not None and values is not None:
            whole[rows] = values
