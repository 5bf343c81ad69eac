"""Trains a Cartesian model on a trajectory or on draws of the internal model, and checks it against the latter."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic

import numpy as np
import torch

from openmmfalcon.errors import FalconError
from openmmfalcon.flow.spaces import randomly_rotated
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.weights import Draws, concatenate, scaled_weights, systematic_resample
from openmmfalcon.inference.witnesses import Witnesses
from openmmfalcon.inference.workers import Workers, torch_generator
from openmmfalcon.molecule.labelling import as_held
from openmmfalcon.progress import Progress
from openmmfalcon.training.base_trainer import BaseTrainer
from openmmfalcon.training.cartesian_fit import Recipe, fit_cartesian
from openmmfalcon.training.cartesian_model import CartesianModel
from openmmfalcon.training.flow_stage import choose_steps

# So many weighted draws of the internal model from this stream, with at most so many seconds for its training.
Teacher = Callable[[int, np.random.SeedSequence, float | None], Draws]

_STEP_COUNTS = (4, 8, 16, 32, 64)
_TEACHING_SHARE, _LEARNING_SHARE = 0.3, 0.9
# Passes through the network for each point of a batch, those of the gradient included.
_PASSES = 14
# Multiply-adds a second on one core. Measuring it would keep a seed from repeating a training.
_CORE_SPEED = 3e10
_LONGEST_ON_CPU = 3600.0
_FEWEST_ITERATIONS = 100
_WITNESSES, _DRAWS_FOR_WITNESSES, _MOST_DRAWS_FOR_WITNESSES = 2000, 8192, 300_000


class CartesianTrainer(BaseTrainer):
    """As `Trainer`. The internal model is asked for only when there is no trajectory, and for the coverage check."""

    _last_resort = 'use architecture="internal"'

    def __init__(
        self,
        target: Target,
        model: CartesianModel,
        seed: np.random.SeedSequence,
        checkpoint: Callable[[], None],
        teacher: Teacher,
    ) -> None:
        super().__init__(target, model, seed, checkpoint)
        self._model, self._teacher = model, teacher
        if self._hours_too_many(self._default_recipe()):
            self._repairs = 0

    def train(self, frames: np.ndarray | None = None, time_limit: float | None = None, thorough: bool = True) -> None:
        record, started, recipe = self._record, monotonic(), self._default_recipe()
        if time_limit is not None and thorough:
            recipe = replace(recipe, iterations=sys.maxsize)
        if time_limit is None and (hours := self._hours_too_many(recipe)):
            raise FalconError(
                f"Training the Cartesian model on {len(self._molecule.atoms)} atoms would take this CPU about "
                f'{hours:,} hours. Use the default architecture="internal", or device="cuda". To go ahead here, '
                "call train(time_limit=...), or ask for less with architecture=Cartesian(width=..., iterations=...)."
            )
        frames = self._lessons(recipe, time_limit) if frames is None else as_held(frames, self._molecule)
        data = self._model.proposal.measure(frames)
        seconds = None
        if time_limit is not None:
            seconds = max(_LEARNING_SHARE * time_limit - (monotonic() - started), 0.1 * time_limit)
            recipe = self._fitting_into(seconds, recipe)
        record.finished = False
        record.ess = record.round_trip_error = record.heavy_shares = self._model.witnesses = None
        earlier_rounds, earlier_seconds = record.rounds, record.seconds
        generator = self._target.generator(self._next_seed())
        iterate = partial(next, fit_cartesian(self._model.proposal.flow, data, recipe, generator, seconds), None)
        # A worker has none of the caller's autograd modes, and rounds alike on any number of cores.
        with Progress("Training the Cartesian model") as progress, Workers(1) as workers:
            try:
                while done := workers.run(iterate)[0]:
                    record.rounds, record.seconds = record.rounds + 1, earlier_seconds + monotonic() - started
                    progress.update("learning", _LEARNING_SHARE * done)
                    self._checkpoint_if_due()
                self._choose_steps(record.rounds - earlier_rounds, recipe.batch_size)
                record.finished = record.rounds >= self._model.recipe.iterations
                progress.update("done", 1.0, record.ess)
            finally:
                workers.wait()
                record.seconds = earlier_seconds + monotonic() - started
                self._checkpoint()

    def _default_recipe(self) -> Recipe:
        """The iterations that are left, and enough for a schedule of their own. A finished model gets all anew."""
        recipe = self._model.recipe
        left = recipe.iterations - (0 if self._record.finished else self._record.rounds)
        return replace(recipe, iterations=max(left, math.ceil(recipe.iterations / 3)))

    def _cpu_seconds(self, points: int) -> float:
        """About how long a CPU would train on this many points; zero on a GPU."""
        work = points * _PASSES * self._model.proposal.cost
        return work / _CORE_SPEED if self._target.device.type == "cpu" else 0.0

    def _hours_too_many(self, recipe: Recipe) -> int | None:
        seconds = self._cpu_seconds(recipe.iterations * recipe.batch_size)
        return math.ceil(seconds / 3600) if seconds > _LONGEST_ON_CPU else None

    def _fitting_into(self, seconds: float, recipe: Recipe) -> Recipe:
        """Smaller batches if a few would use up the time, and steps too small to undo a longer training before."""
        excess = max(1.0, self._cpu_seconds(_FEWEST_ITERATIONS * recipe.batch_size) / seconds)
        rate = recipe.learning_rate / max(math.sqrt(excess), self._record.seconds / seconds)
        return replace(recipe, batch_size=max(1, int(recipe.batch_size / excess)), learning_rate=rate)

    def _lessons(self, recipe: Recipe, time_limit: float | None) -> np.ndarray:
        """Equally weighted frames of the internal model: as many as take a small share of the training's time."""
        seconds = min(time_limit or math.inf, 0.03 * recipe.iterations)
        count = int(np.clip(0.1 * seconds / (5e-5 + self._target.scorer.context_seconds), 1000, 400_000))
        seed = self._next_seed()
        draws = self._teacher(count, seed, time_limit and _TEACHING_SHARE * time_limit)
        return draws.positions[_picked(draws, count, seed)]

    def _choose_steps(self, new_rounds: int, batch_size: int) -> None:
        """The pilots take a fixed share of the training's work. A draw costs a pass for each coordinate and step."""
        for_a_round = batch_size * _PASSES / (200 * self._model.proposal.n_noise)
        # A brief call must not judge a long-trained model by a handful of draws.
        draws = int(np.clip(max(new_rounds * for_a_round, min(self._record.rounds * for_a_round, 1000)), 4, 20_000))
        choose_steps(self._target, self._record, draws, self._next_seed(), _STEP_COUNTS, self._model.grid)

    def _check_coverage(self) -> list[float]:
        seed = self._next_seed()
        draws = self._teacher(_DRAWS_FOR_WITNESSES, seed, None)
        while len(draws) < _MOST_DRAWS_FOR_WITNESSES and Estimator(draws).ess < _WITNESSES:
            draws = concatenate([draws, self._teacher(len(draws), self._next_seed(), None)])
        rows = _picked(draws, _WITNESSES, seed)
        log_p = torch.from_numpy(-draws.energies[rows] / self._target.kt - Estimator(draws).log_z).float()
        # Each is turned at random, since the model need not be equally good in every orientation.
        points = randomly_rotated(self._model.proposal.measure(draws.positions[rows]).cpu(), torch_generator(seed))
        self._record.heavy_shares = self._model.check_against(Witnesses(points, log_p))
        self._checkpoint()
        return self._record.heavy_shares


def _picked(draws: Draws, count: int, seed: np.random.SeedSequence) -> np.ndarray:
    """Rows picked by weight, in random order."""
    rng = np.random.default_rng(seed)
    return rng.permutation(systematic_resample(scaled_weights(draws.log_weights, draws.signs), count, rng))
