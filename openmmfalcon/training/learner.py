"""One round of training: walkers and the model make data, and the warp and the stiff stage learn from it."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference import columns
from openmmfalcon.inference.dynamics import Constraints
from openmmfalcon.inference.target import Points, Target, random_rows
from openmmfalcon.inference.walkers import Visits, Walkers
from openmmfalcon.inference.weights import bennett, overlap
from openmmfalcon.inference.workers import Workers
from openmmfalcon.molecule.automorphisms import Symmetries
from openmmfalcon.training.adam import Adam
from openmmfalcon.training.objectives import stiff_loss, warp_loss
from openmmfalcon.training.reminders import Reminders

# At a tilt of 1, walkers gather in step with each state's share of the weights' variance. That, and recalling neglected
# points, would only chase clashes and noise until the model overlaps the bulk of the target by this much.
_EARLY_TILT, _TILT, _FITS_THE_BULK = 0.5, 1.0, 0.4
# The first group of walkers is kept hotter than the model, so that rare basins are learned from enough points.
_HEATS = (0.65, 1.0)
_ROUNDS_BETWEEN_SWAPS = 3
_WALKERS_FOR_A_FIND = 6
_FEWEST_STIRRED = 8
# The learning rates are for a warp of this width. A wider one takes smaller steps.
_WIDTH = 32


@dataclass(frozen=True)
class Effort:
    """How a round divides its work."""

    group_size: int = 384
    remembered_rounds: int = 10
    warp_steps: int = 8
    warp_batch: int = 512
    warp_rate: float = 0.016
    stiff_steps: int = 8
    stiff_batch: int = 256
    stiff_rate: float = 0.012

    @classmethod
    def for_cost(cls, context_seconds: float) -> "Effort":
        """Rations a costly energy: fewer new points in a round, each learned from for longer."""
        size = cls.group_size
        while size > 24 and size * context_seconds > 0.05:
            size //= 2
        return cls(group_size=size, remembered_rounds=min(cls.remembered_rounds * cls.group_size // size, 30))


class RoundReport(NamedTuple):
    """ln(p / q) at the round's fresh draws, and the overlap of p and q."""

    log_weights: Tensor
    overlap: float


class Learner:
    """Holds the walkers, their recent visits and the optimisers."""

    def __init__(
        self,
        target: Target,
        symmetries: Symmetries,
        constraints: Constraints,
        torsions: Tensor,
        effort: Effort,
        workers: Workers,
        seed: np.random.SeedSequence,
    ) -> None:
        """The walkers start at random columns of `torsions` (d, ·)."""
        self._target, self._effort, self._workers = target, effort, workers
        self._warp_generator, self._stiff_generator, *generators = map(target.generator, seed.spawn(len(_HEATS) + 2))
        self._groups = workers.map(partial(Walkers, target, torsions, effort.group_size), generators)
        self._memory: deque[Visits] = deque(maxlen=2 * len(_HEATS) * effort.remembered_rounds)
        self._symmetries, self._constraints, self._rounds = symmetries, constraints, 0
        self._reminders, self._overlap = Reminders(effort.group_size // 8), 0.0
        self._warp_optimiser = Adam(target.proposal.warp.parameters())
        self._stiff_optimiser = Adam(target.proposal.stiff.parameters())

    def spread(self, beta: float) -> None:
        """Let the walkers leave their start."""
        self._workers.map(lambda group: group.wander(10, beta), self._groups)

    def plant(self, points: Points) -> None:
        """Move walkers to some of `points`: several to each, and at most a quarter of the walkers."""
        count = min(_WALKERS_FOR_A_FIND * len(points.log_p), self._effort.group_size // 4)
        for group in self._groups if count else ():
            chosen = points.take(random_rows(len(points.log_p), count, group.generator))
            # The oldest make room, so that a second planting spares the first.
            joined = columns.join([group.points, chosen])
            group.points = Points._make(field[..., count:] for field in joined)

    def plant_frames(self, frames: np.ndarray) -> None:
        """As `plant`, at some of `frames` (F, N, 3)."""

        def scored() -> Points:
            rows = np.linspace(0, len(frames) - 1, self._effort.group_size, dtype=int)
            points = self._target.score_positions(frames[rows])
            return points.take(points.log_p.isfinite().nonzero()[:, 0])

        self.plant(self._workers.run(scored)[0])

    def round(self, beta: float, rate: float, move_knots: bool) -> RoundReport:
        """Train towards the target flattened by `beta`, at a fraction `rate` of the full learning rates."""
        self._rounds += 1
        rate *= _WIDTH / self._target.proposal.warp.first_bias.shape[1]
        if self._rounds % _ROUNDS_BETWEEN_SWAPS == 0:
            self._workers.map(lambda group: group.swap(self._symmetries), self._groups)
        relax = self._rounds % 2 == 0
        if not relax:
            self._workers.run(partial(self._attend_to_neglected, beta))
        tilt = _TILT if self._overlap > _FITS_THE_BULK else _EARLY_TILT
        moves = (
            partial(group.advance, heat * beta, tilt, relax) for group, heat in zip(self._groups, _HEATS, strict=True)
        )
        pairs = self._workers.run(*moves)
        self._memory.extend(visits for pair in pairs for visits in pair)
        ((log_p, log_ratios),) = self._workers.run(partial(self._normalised, beta))
        self._workers.run(
            partial(self._train_stiff, log_ratios, rate), partial(self._train_warp, log_p, rate, move_knots)
        )
        latest = log_ratios[-2 * self._effort.group_size :]
        log_weights = torch.cat([draws.log_w - draws.log_q for _, draws in pairs])
        report = RoundReport(log_weights, overlap(latest.numpy(force=True)))
        self._overlap += (report.overlap - self._overlap) / 5
        return report

    def _attend_to_neglected(self, beta: float) -> None:
        """Dynamics turns a few neglected points into enough different ones to learn from."""
        rows = self._reminders.exchange(self._groups[-1], beta, recall=self._overlap > _FITS_THE_BULK)
        if len(rows) >= _FEWEST_STIRRED:
            self._groups[-1].stir(rows, self._constraints)

    def _normalised(self, beta: float) -> tuple[Tensor, Tensor]:
        """The flattened, normalised ln p(θ) and ln(p / q) of all remembered visits."""
        log_p = beta * torch.cat([visits.log_w for visits in self._memory])
        log_q = torch.cat([visits.log_q for visits in self._memory])
        log_p = (log_p - bennett((log_p - log_q).numpy(force=True))).float()
        return log_p, log_p - log_q

    def _train_warp(self, log_p: Tensor, rate: float, move_knots: bool) -> None:
        warp, effort = self._target.proposal.warp, self._effort
        torsions = torch.cat([visits.points.torsions for visits in self._memory], 1)
        if move_knots:
            warp.place_knots(torsions)
        for _ in range(effort.warp_steps if len(torsions) else 0):
            rows = random_rows(len(log_p), effort.warp_batch, self._warp_generator)
            self._warp_optimiser.step(warp_loss(warp, torsions[:, rows], log_p[rows]), rate * effort.warp_rate)

    def _train_stiff(self, log_ratios: Tensor, rate: float) -> None:
        stiff, effort = self._target.proposal.stiff, self._effort
        points = columns.join([visits.points for visits in self._memory])
        # Points count by the target's share of them. The floor lets a state that is fitted badly so far recover.
        weights = (log_ratios.sigmoid() + 0.05) * log_ratios.isfinite()
        chosen = weights.multinomial(effort.stiff_steps * effort.stiff_batch, True, generator=self._stiff_generator)
        for rows in chosen.split(effort.stiff_batch):
            self._stiff_optimiser.step(stiff_loss(stiff, points.take(rows)), rate * effort.stiff_rate)
