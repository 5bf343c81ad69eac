"""Trains a model from energies alone: warp and stiff stage, then the flow map, then the coverage check."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from time import monotonic

import numpy as np
from torch import Tensor

from openmmfalcon.errors import UnreliableEstimateError
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.inference.coverage import Coverage, check_coverage
from openmmfalcon.inference.diagnostics import MAX_UNCOVERED
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.workers import Workers, torch_generator
from openmmfalcon.molecule.automorphisms import Symmetries, find_symmetries
from openmmfalcon.molecule.coordinates import DIHEDRAL, Coordinate, Kind
from openmmfalcon.training.flow_stage import choose_steps, train_flow_map
from openmmfalcon.training.harmonic_start import start_harmonic
from openmmfalcon.training.learner import Effort, Learner
from openmmfalcon.training.model import Model
from openmmfalcon.training.progress import Progress, notify
from openmmfalcon.training.schedule import Schedule, default_seconds

_SECONDS_BETWEEN_CHECKPOINTS = 20.0
_LEARNING_SHARE = 0.88
_REPAIRS = 2


class Trainer:
    """Improves `model` in place. `checkpoint` is called whenever it is worth storing."""

    def __init__(
        self,
        target: Target,
        model: Model,
        seed: np.random.SeedSequence,
        checkpoint: Callable[[], None],
    ) -> None:
        self._target, self._molecule, self._record = target, model.molecule, model.record
        self._zmatrix = model.design.zmatrix
        self._seed, self._checkpoint = seed, checkpoint
        self._last_check: Coverage | None = None

    def train(self, frames: np.ndarray | None = None, time_limit: float | None = None, thorough: bool = True) -> None:
        """Go on from the present model. `frames` (F, N, 3) show the walkers where else to look."""
        record, started = self._record, monotonic()
        usual = default_seconds(len(self._molecule.atoms), self._target.scorer.context_seconds)
        default = max(usual - record.seconds, usual / 3)
        thorough = thorough and time_limit is not None
        seconds = min(time_limit or default, math.inf if thorough else default)
        hints = None if frames is None else self._target.proposal.measure(frames)[0]
        with Progress("Training") as progress, Workers(2) as workers:
            schedule = Schedule(record, self._target.proposal.n_soft, seconds * _LEARNING_SHARE, thorough)
            earlier_rounds, earlier_seconds = record.rounds, record.seconds
            try:
                self._learn(schedule, hints, workers, progress)
                self._fit_flow_map(schedule.beta, record.rounds - earlier_rounds, workers, progress)
                record.finished = (
                    not (time_limit and schedule.ran_out_of_time)
                    or schedule.ess >= schedule.good_enough
                    or earlier_seconds + seconds >= usual
                )
                progress.update("done", 1.0, record.ess)
            finally:
                workers.wait()
                record.seconds = earlier_seconds + monotonic() - started
                self._checkpoint()

    def ensure_coverage(self) -> None:
        """Check coverage unless that is known, and train on while it fails."""
        for repairs_left in range(_REPAIRS, -1, -1):
            uncovered = (self._record.heavy_shares or self._check_coverage())[-1]
            if self._record.is_covered:
                return
            if not repairs_left:
                raise UnreliableEstimateError(
                    f"Independent walkers find about {uncovered:.0%} of the distribution in states that the model all "
                    "but never proposes, so its answers would be wrong. Train for longer with train(time_limit=...). "
                    "If that does not help, the molecule is too flexible for this method."
                )
            notify(f"The model all but misses about {uncovered:.0%} of the distribution, so training goes on.")
            self.train()

    @cached_property
    def _effort(self) -> Effort:
        return Effort.for_cost(self._target.scorer.context_seconds)

    @cached_property
    def _symmetries(self) -> Symmetries:
        return find_symmetries(self._molecule)

    def _next_seed(self) -> np.random.SeedSequence:
        # The round count keeps a resumed training from repeating the first one's draws.
        (child,) = self._seed.spawn(1)
        return np.random.SeedSequence(child.entropy, spawn_key=(*child.spawn_key, self._record.rounds))

    def _learn(self, schedule: Schedule, hints: Tensor | None, workers: Workers, progress: Progress) -> None:
        record, proposal = self._record, self._target.proposal
        workers.run(partial(start_harmonic, self._target, self._zmatrix, self._molecule.positions))
        # The flow map corrects one particular warp, and that warp is about to change.
        proposal.flow.network.rescale(0.0)
        record.finished, record.steps = False, 1
        record.ess = record.round_trip_error = record.heavy_shares = None
        start, _ = proposal.measure(self._molecule.positions[None])
        learner = Learner(
            self._target, self._symmetries, start, self._effort, workers, torch_generator(self._next_seed())
        )
        learner.spread(schedule.beta)
        if self._last_check is not None:
            learner.plant(self._last_check.missed)
        saved = monotonic()
        while not schedule.done:
            if hints is not None and record.annealed >= 1:
                learner.plant_torsions(hints)
                hints = None
            if schedule.searches:
                shares, missed = self._search(0)
                schedule.observe_search(shares[-1] > MAX_UNCOVERED)
                learner.plant(missed)
            schedule.observe(learner.round(schedule.beta, schedule.rate, schedule.moves_knots))
            progress.update(schedule.stage, _LEARNING_SHARE * schedule.fraction, schedule.ess)
            if monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS:
                self._checkpoint()
                saved = monotonic()

    def _fit_flow_map(self, beta: float, rounds: int, workers: Workers, progress: Progress) -> None:
        """Its draws and iterations are in proportion to the rounds, which makes it a fixed share of the time."""
        size = self._effort.group_size

        def report(fraction: float) -> None:
            progress.update("fitting the flow map", _LEARNING_SHARE + (1 - _LEARNING_SHARE) * fraction)

        if self._target.proposal.n_soft:
            draws = size * min(1 + rounds // 2, 500)
            train_flow_map(self._target, beta, draws, min(2 * rounds, 4000), workers, self._next_seed(), report)
        choose_steps(self._target, self._record, size * min(2 + rounds // 5, 60), self._next_seed())

    def _check_coverage(self) -> list[float]:
        # Walkers share the model's coordinates, which are least certain for rings and inverting centres.
        with_dynamics = any(
            row.kind is Kind.CLOSURE or (row.kind is Kind.OFFSET and Coordinate(index, DIHEDRAL) in self._zmatrix.soft)
            for index, row in enumerate(self._zmatrix.rows)
        )
        self._last_check = self._search(self._effort.group_size // 3 if with_dynamics else 0)
        self._record.heavy_shares = self._last_check.heavy_shares
        self._checkpoint()
        return self._record.heavy_shares

    def _search(self, replicas: int) -> Coverage:
        """The more torsions there are, and the longer training has taken, the more walkers search."""
        record = self._record
        hardness = min(max(1, self._target.proposal.n_soft // 7, record.rounds // 200), 6)
        size = hardness * self._effort.group_size
        # Uneven weights need a long pilot to estimate ln Z and the mean energy.
        pilot = draw(self._target, 10 * min(hardness, 3) * size, time_grid(record.steps), self._next_seed())
        return check_coverage(self._target, self._molecule, self._symmetries, pilot, size, replicas, self._next_seed())
