"""Trains a model from energies alone: warp and stiff stage, then the flow map, then the coverage check."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from time import monotonic

import numpy as np

from openmmfalcon.flow.grids import time_grid
from openmmfalcon.inference.coverage import Coverage, check_coverage
from openmmfalcon.inference.diagnostics import MAX_UNCOVERED
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.workers import Workers
from openmmfalcon.molecule.automorphisms import Symmetries, find_symmetries
from openmmfalcon.molecule.labelling import as_held
from openmmfalcon.progress import Progress
from openmmfalcon.training.base_trainer import BaseTrainer
from openmmfalcon.training.flow_stage import choose_steps, train_flow_map
from openmmfalcon.training.harmonic_start import start_harmonic
from openmmfalcon.training.learner import Effort, Learner
from openmmfalcon.training.model import BaseModel
from openmmfalcon.training.schedule import Schedule, default_seconds

_LEARNING_SHARE = 0.88


class Trainer(BaseTrainer):
    """Trains the internal architecture."""

    def __init__(
        self, target: Target, model: BaseModel, seed: np.random.SeedSequence, checkpoint: Callable[[], None]
    ) -> None:
        super().__init__(target, model, seed, checkpoint)
        self._zmatrix = model.design.zmatrix
        self._last_check: Coverage | None = None

    def train(self, frames: np.ndarray | None = None, time_limit: float | None = None, thorough: bool = True) -> None:
        """Go on from the present model. `frames` (F, N, 3) show the walkers where else to look."""
        record, started = self._record, monotonic()
        usual = default_seconds(len(self._molecule.atoms), self._target.scorer.context_seconds)
        default = max(usual - record.seconds, usual / 3)
        thorough = thorough and time_limit is not None
        seconds = min(time_limit or default, math.inf if thorough else default)
        hints = None if frames is None else as_held(frames, self._molecule)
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

    @cached_property
    def _effort(self) -> Effort:
        return Effort.for_cost(self._target.scorer.context_seconds)

    @cached_property
    def _symmetries(self) -> Symmetries:
        return find_symmetries(self._molecule)

    def _learn(self, schedule: Schedule, hints: np.ndarray | None, workers: Workers, progress: Progress) -> None:
        record, proposal = self._record, self._target.proposal
        workers.run(partial(start_harmonic, self._target, self._zmatrix, self._molecule.positions))
        # The flow map corrects one particular warp, and that warp is about to change.
        proposal.flow.network.rescale(0.0)
        record.finished, record.steps = False, 1
        record.ess = record.round_trip_error = record.heavy_shares = None
        start, _ = proposal.measure(self._molecule.positions[None])
        seed, constraints = self._next_seed(), self._molecule.constraints
        learner = Learner(self._target, self._symmetries, constraints, start, self._effort, workers, seed)
        learner.spread(schedule.beta)
        if self._last_check is not None:
            learner.plant(self._last_check.missed)
        while not schedule.done:
            if hints is not None and record.annealed >= 1:
                learner.plant_frames(hints)
                hints = None
            if schedule.searches:
                shares, missed = self._search(final=False)
                schedule.observe_search(shares[-1] > MAX_UNCOVERED)
                learner.plant(missed)
            schedule.observe(learner.round(schedule.beta, schedule.rate, schedule.moves_knots))
            progress.update(schedule.stage, _LEARNING_SHARE * schedule.fraction, schedule.ess)
            self._checkpoint_if_due()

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
        self._last_check = self._search(final=True)
        self._record.heavy_shares = self._last_check.heavy_shares
        self._checkpoint()
        return self._record.heavy_shares

    def _search(self, final: bool) -> Coverage:
        """The more torsions there are, and the longer training has taken, the more walkers search."""
        record, n_soft = self._record, self._target.proposal.n_soft
        hardness = min(max(1, n_soft // 7, record.rounds // 200), 3)
        size = hardness * self._effort.group_size
        # Walkers cannot enter a tight fold, and share the model's coordinates, which are least certain for rings.
        may_fold = self._zmatrix.may_fold or hardness > 1
        replicas = size // 3 if may_fold or (final and self._zmatrix.has_rings_or_inversions) else 0
        # Only the final check has to measure small shares.
        walkers = size if final else self._effort.group_size
        # Uneven weights need a long pilot to estimate ln Z and the mean energy.
        pilot = draw(self._target, 10 * size, time_grid(record.steps).to(self._target.device), self._next_seed())
        return check_coverage(
            self._target, self._molecule, self._symmetries, pilot, walkers, replicas, self._next_seed()
        )
