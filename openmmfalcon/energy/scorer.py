"""Batched energies and forces: from kernels where the Context confirms them, and otherwise from Contexts."""

import copy
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import openmm
import torch
from torch import Tensor

from openmmfalcon.energy.checking import compare
from openmmfalcon.energy.contexts import REFERENCE, ContextPool, Platform, is_gpu
from openmmfalcon.energy.kernels import Kernels, Scores
from openmmfalcon.energy.lowering import may_have_kernel
from openmmfalcon.errors import FalconError

_CHECKED_ROWS = 2
_AUDITED_ROWS = 16
_JITTER = 0.002  # nm: enough to leave an energy minimum or a symmetric geometry, where errors hide or forces jump
_PAIRS_PER_CALL = 2**26  # about a quarter of a second: Ctrl-C is heard between native calls


class _Split(NamedTuple):
    """Who scores which force. It is replaced whole, so a call on another thread never sees half a change."""

    fast: list[int]
    slow: list[int]
    authority: ContextPool | None  # the Reference platform, for the fast forces
    remainder: ContextPool | None  # the fastest platform, for the slow ones


class Scorer:
    """Scores (B, N, 3) CPU tensors in nm, giving kJ/mol. Safe to call from several threads.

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
        if mode not in ("auto", "context"):
            raise FalconError(f'energy must be "auto" or "context", not {mode!r}.')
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
        self._checked = False
        if self._start is not None:
            self._check_once(self._start[None])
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

    def describe(self) -> str:
        split = self._split
        kernels = f"vector kernels ({self._kernels.instruction_set})"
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
        return torch.from_numpy(self._score(positions, False, threads, exact)[0])

    def energies_and_forces(
        self, positions: Tensor, threads: int | None = None, *, exact: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Also the forces, in the dtype of the positions. Those on virtual sites are passed on to their parents."""
        energies, forces = self._score(positions, True, threads, exact)
        return torch.from_numpy(energies), torch.from_numpy(forces)

    def audit(self, positions: Tensor, energies: Tensor) -> bool:
        """Whether the Context confirms these energies. If not, score them again: the guilty kernels are now gone.

        Of more than 16 conformations, it takes the 8 lowest in energy and 8 evenly spaced ones.
        """
        if not self._split.fast and not self._demoted:
            return True
        rows = _sample_rows(energies.detach().numpy(), _AUDITED_ROWS)
        chosen = positions.detach()[rows]
        with self._lock:
            split = self._split
            if split.authority:
                batch = chosen.double().numpy()
                if not self._agrees(split.fast, batch, False, split.authority.evaluate(batch, True, 1)):
                    self._demote(batch, with_forces=False)
                    return False
        # The energies may date from before a demotion. Scoring again helps only if the Context repeats itself.
        present = self.energies(chosen, 1)
        return _match(energies.detach()[rows], present) or not _match(self.energies(chosen, 1), present)

    def _score(self, positions: Tensor, with_forces: bool, threads: int | None, exact: bool) -> Scores:
        batch = positions.detach().contiguous().numpy()
        threads = threads or torch.get_num_threads()
        self._check_once(batch)
        split = self._split
        size = threads * max(512, _PAIRS_PER_CALL // batch.shape[1] ** 2)
        if len(batch) <= size:
            return self._score_part(split, batch, with_forces, threads, exact)
        scores = _allocate(batch, with_forces)
        for start in range(0, len(batch), size):
            rows = slice(start, start + size)
            _store(scores, rows, self._score_part(split, batch[rows], with_forces, threads, exact))
        return scores

    def _score_part(self, split: _Split, batch: np.ndarray, with_forces: bool, threads: int, exact: bool) -> Scores:
        if split.remainder and not split.fast:
            scores = _allocate(batch, with_forces)
            _store(scores, slice(None), split.remainder.evaluate(batch, with_forces, threads))
            return scores
        energies, forces = scores = self._kernels.evaluate(split.fast, batch, with_forces, threads)
        if exact and split.authority:
            finite = np.isfinite(energies)
            if forces is not None:
                finite &= np.isfinite(forces).all((1, 2))
            if not finite.all():
                _store(scores, ~finite, split.authority.evaluate(batch[~finite], with_forces, threads))
        if split.remainder:
            _store(scores, slice(None), _sum(scores, split.remainder.evaluate(batch, with_forces, threads)))
        return scores

    def _check_once(self, batch: np.ndarray) -> None:
        if self._checked or not len(batch):
            return
        with self._lock:
            split = self._split
            if self._checked or not split.authority:
                return
            rows = _sample_rows(self._kernels.evaluate(split.fast, batch, False, 1)[0], _CHECKED_ROWS)
            chosen = batch[np.resize(rows, _CHECKED_ROWS)]
            chosen = chosen + np.random.default_rng(0).normal(0.0, _JITTER, chosen.shape)
            found = self._kernels.evaluate(split.fast, chosen, True, 1)
            verdict = compare(chosen, found, split.authority.evaluate(chosen, True, 1))
            if not verdict.agrees:
                self._demote(chosen, with_forces=True)
            self._checked = verdict.conclusive

    def _demote(self, positions: np.ndarray, with_forces: bool) -> None:
        """Hands the Context each force that disagrees by itself, or all of them if only their sum does."""
        fast = self._split.fast
        guilty = [
            index
            for index in fast
            if not self._agrees(
                [index], positions, with_forces, self._pool([index], REFERENCE).evaluate(positions, True, 1)
            )
        ] or fast
        self._demoted += guilty
        split = self._divide([index for index in fast if index not in guilty])
        assert split.remainder is not None
        split.remainder.evaluate(positions, False, 1)  # measures `context_seconds`
        self._split = split

    def _agrees(self, forces: list[int], positions: np.ndarray, with_forces: bool, expected: Scores) -> bool:
        return compare(positions, self._kernels.evaluate(forces, positions, with_forces, 1), expected).agrees

    def _divide(self, fast: list[int]) -> _Split:
        slow = [i for i, force in enumerate(self._system.getForces()) if i not in fast and _has_energy(force)]
        authority = self._pool(fast, REFERENCE) if fast else None
        return _Split(fast, slow, authority, self._pool(slow, self._platform) if slow else None)

    def _pool(self, forces: list[int], platform: Platform | None) -> ContextPool:
        return ContextPool(self._system, forces, self._parameters, platform)


def _has_energy(force: openmm.Force) -> bool:
    name = type(force).__name__
    return name not in ("CMMotionRemover", "AndersenThermostat") and not name.endswith("Barostat")


def _sample_rows(energies: np.ndarray, count: int) -> np.ndarray:
    """At most `count` rows: half the lowest in energy, which are the soundest and weigh most, and half spread out."""
    if len(energies) <= count:
        return np.arange(len(energies))
    lowest = np.argpartition(np.where(np.isfinite(energies), energies, np.inf), count // 2)[: count // 2]
    return np.union1d(lowest, np.linspace(0, len(energies) - 1, count // 2).astype(int))


def _match(a: Tensor, b: Tensor) -> bool:
    finite = a.isfinite() & b.isfinite()
    return torch.allclose(a[finite].double(), b[finite], rtol=1e-5, atol=0.01)


def _allocate(batch: np.ndarray, with_forces: bool) -> Scores:
    return np.empty(len(batch)), np.empty_like(batch) if with_forces else None


def _sum(a: Scores, b: Scores) -> Scores:
    with np.errstate(invalid="ignore"):
        return a[0] + b[0], None if a[1] is None else a[1] + b[1]


def _store(scores: Scores, rows: slice | np.ndarray, part: Scores) -> None:
    scores[0][rows] = part[0]
    if scores[1] is not None:
        with np.errstate(over="ignore"):
            scores[1][rows] = part[1]
