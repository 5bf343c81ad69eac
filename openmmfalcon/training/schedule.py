"""When to cool the target, when to lower the learning rate, and when to stop.

Training anneals the torsions' surface from hot, where no barrier hides a basin, then learns at the full rate until
the model is good enough, stalls or runs out of time, and then lowers the rate to zero. Apart from the time limit,
nothing depends on the clock, so a seed repeats a training.
"""

import math
from statistics import fmean
from time import monotonic

import torch

from openmmfalcon.inference.weights import ess_fraction
from openmmfalcon.model.designer import FEW_SOFT
from openmmfalcon.training.learner import RoundReport
from openmmfalcon.training.record import TrainingRecord

HOTTEST = 0.2
_WARM_UP_ROUNDS = 4
_WINDOW = 10
# Shares of the time limit by which annealing ends, searches end, and the rate starts to fall.
_ANNEALED_BY, _SEARCHING_UNTIL, _SETTLING_FROM = 0.25, 0.55, 0.65
_PERFECT_ESS = 0.99
# Below this overlap, walkers keep finding what the model lacks, so the overlap stands still while the model improves.
_CLOSE_FIT = 0.75


def default_seconds(n_atoms: int, context_seconds: float) -> float:
    """The time that default training may take. Forces without a kernel get longer."""
    for_size = min(170 * max(1.0, n_atoms / 40) ** 3, 600 * max(1.0, n_atoms / 70) ** 2)
    return min(for_size * (1 + min(context_seconds / 2e-3, 3)), 3600)


class Schedule:
    """Steers one call's rounds. If `thorough`, only a nearly perfect model counts as good enough."""

    def __init__(self, record: TrainingRecord, n_soft: int, seconds: float, thorough: bool) -> None:
        self._record, self._seconds, self._thorough = record, seconds, thorough
        self._annealing_rounds = 10 + 3 * n_soft
        # Most small molecules settle before their first search, and leave that to the coverage check. At the same ESS,
        # a large one has the heavier tail.
        self._first_search, self._least_ess = (160, 0.2) if n_soft <= FEW_SOFT else (self._annealing_rounds, 0.4)
        # Annealing that an earlier time limit hurried is made up for.
        record.annealed = min(record.annealed, record.rounds / self._annealing_rounds)
        # Flattening makes rare basins too common rather than too rare. This much costs about 4% of the ESS.
        self._flattening = 0.3 / math.sqrt(n_soft + 3)
        self._start = monotonic()
        self._rounds = 0
        self._overlaps: list[float] = []
        self._log_weights: list[torch.Tensor] = []
        self._settling_since: int | None = None
        self._settled = 0.0
        self._next_search = 0
        self.ess = 0.0
        self.ran_out_of_time = False

    @property
    def beta(self) -> float:
        """The power of the torsions' marginal density that the model is trained on."""
        # A model that fits closely has little to gain from flattening, and would lose most of its ESS to it.
        misfit = min(1.0, 8 * (1 - fmean(self._overlaps[-_WINDOW:]))) if self._overlaps else 1.0
        return HOTTEST * ((1 - self._flattening * misfit) / HOTTEST) ** self._record.annealed

    @property
    def rate(self) -> float:
        """The learning rate, as a share of the full one."""
        return min((self._rounds + 1) / _WARM_UP_ROUNDS, 1 - self._settled)

    @property
    def moves_knots(self) -> bool:
        return self._rounds % 5 == 2 and self._settled < 0.5

    @property
    def searches(self) -> bool:
        """Whether it is time to search for basins that training has missed, which it is ever more rarely."""
        has_time = self._settling_since is None and self._used < _SEARCHING_UNTIL
        return has_time and self._record.rounds >= self._first_search and self._rounds >= self._next_search

    @property
    def done(self) -> bool:
        return self._settled >= 1

    @property
    def stage(self) -> str:
        if self._record.annealed < 1:
            return "finding the basins"
        return "learning" if self._settling_since is None else "settling"

    @property
    def fraction(self) -> float:
        """A guess at the share of the work that is done."""
        if self._settling_since is not None:
            return _SETTLING_FROM + (1 - _SETTLING_FROM) * self._settled
        # The ESS says nothing about the work ahead until annealing is over.
        shortfall = min(self.good_enough / max(self.ess, 1e-9), 2.0) if len(self._overlaps) >= _WINDOW else 1.0
        expected = (
            math.inf if self._thorough else max(1.5 * self._annealing_rounds, self._rounds * max(1.0, shortfall) ** 2)
        )
        return max(self._used, _SETTLING_FROM * self._rounds / expected)

    @property
    def good_enough(self) -> float:
        """The ESS at which default training settles. The harder the molecule, the sooner more draws pay better."""
        return self._least_ess + (0.9 - self._least_ess) / (1 + (self._record.rounds / 25) ** 2)

    def observe_search(self, found_more: bool) -> None:
        """New basins must be learned before training may stop, and are a reason to search again soon."""
        rounds = max(self._rounds, 2 * self._annealing_rounds)
        self._next_search = self._rounds + (rounds // 2 if found_more else 2 * rounds)
        if found_more:
            self._overlaps.clear()

    def observe(self, report: RoundReport) -> None:
        """Move on by one round."""
        record = self._record
        self._rounds += 1
        record.rounds += 1
        self._log_weights = [*self._log_weights[1 - _WINDOW :], report.log_weights]
        self.ess = ess_fraction(torch.cat(self._log_weights).numpy(force=True))
        if record.annealed < 1:
            record.annealed = min(1.0, max(record.annealed + 1 / self._annealing_rounds, self._used / _ANNEALED_BY))
        else:
            self._overlaps.append(report.overlap)
        if self._settling_since is None and (self._used > _SETTLING_FROM or self._has_learned_enough()):
            self._settling_since = self._rounds
            self.ran_out_of_time = self._used > _SETTLING_FROM
        if self._settling_since is not None:
            by_rounds = (self._rounds - self._settling_since) / (self._settling_since * (1 / _SETTLING_FROM - 1))
            self._settled = min(1.0, max(by_rounds, (self._used - _SETTLING_FROM) / (1 - _SETTLING_FROM)))

    @property
    def _used(self) -> float:
        return (monotonic() - self._start) / self._seconds

    def _has_learned_enough(self) -> bool:
        count = len(self._overlaps)
        if count < self._annealing_rounds / 2:
            return False
        if self.ess >= (_PERFECT_ESS if self._thorough else self.good_enough):
            return True
        if count < 20 * _WINDOW:
            return False
        # Stalled: doubling the rounds has removed under 1% of the mismatch.
        window = count // 8
        before, now = fmean(self._overlaps[count // 2 - window : count // 2]), fmean(self._overlaps[-window:])
        return now > _CLOSE_FIT and now - before < 0.01 * (1 - before)
