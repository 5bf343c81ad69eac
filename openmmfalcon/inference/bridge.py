"""Sequential Monte Carlo from the draws of one target to another target.

Particles are reweighted, resampled within independent populations and moved, and each keeps its sign. A pilot run that
is thrown away fixes the stages and the step sizes, so the estimate of Z stays unbiased.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from openmmfalcon.inference import columns
from openmmfalcon.inference.importance import batch_size
from openmmfalcon.inference.landmarks import Landmarks
from openmmfalcon.inference.passage import Chains, Passage, Places, Reach
from openmmfalcon.inference.smc import tuned
from openmmfalcon.inference.target import finite_or_zero_weight
from openmmfalcon.inference.weights import Draws, longest_step, resample_populations, scaled_weights
from openmmfalcon.inference.workers import Workers

MOST_STAGES = 100
# Stages at λ = 1, which change nothing if the particles have kept up.
WATCHED_STAGES = 2

_KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP = 0.8, 1e-3, 0.25
# A basin that only the searches have seen may gain a factor of e to the first power on the particles in one step, once
# it has less than e to the second power left to gain.
_LARGEST_GAIN, _NEGLIGIBLE_DEPTH, _SHORTEST_WARY_STEP = 1.2, 8.0, 0.01
_GLIDE_ACCEPTANCE, _NUDGE_ACCEPTANCE = 0.7, 0.35
_SIGNIFICANT_DRIFT, _ROUNDING = 4.0, 1e-3


class Stage(NamedTuple):
    """λ, and the step sizes there."""

    progress: float
    reach: Reach


class Plan(NamedTuple):
    """The stages, and where torsions jump to."""

    stages: list[Stage]
    landmarks: Landmarks


class Crossing(NamedTuple):
    """Draws of the new target, their ln(p_new / p_old), and whether they were still on their way at the end."""

    draws: Draws
    log_ratios: np.ndarray
    lags: bool


class _Run:
    """Populations on their way. `log_weights` is (populations, size)."""

    def __init__(
        self, passage: Passage, landmarks: Landmarks, start: Draws, rows: slice, size: int, seed: np.random.SeedSequence
    ) -> None:
        self.chains = Chains(passage, passage.measure(torch.from_numpy(start.positions[rows])), landmarks, seed)
        # This is 0 but for rounding, unless the old System is not quite the one that the draws were made with.
        correction = torch.from_numpy(start.energies[rows]) / passage.old.kt - self.chains.places.u_old
        self.log_weights = (start.log_weights[rows] + finite_or_zero_weight(correction).numpy()).reshape(-1, size)
        self.signs, self._new = start.signs[rows], passage.new
        self.progress = 0.0
        self._rng = np.random.default_rng(seed)

    def advance(self, progress: float) -> None:
        places = self.chains.places
        increments = (progress - self.progress) * places.log_ratios.numpy().reshape(self.log_weights.shape)
        rows, self.log_weights = resample_populations(self.log_weights + increments, self._rng)
        self.chains.places = columns.take(places, torch.from_numpy(rows))
        self.signs, self.progress = self.signs[rows], progress

    @torch.no_grad()
    def finish(self, reach: Reach, sweeps: int) -> list[np.ndarray]:
        """Move on at λ = 1. Returns positions, energies, log weights, signs, ln(p_new / p_old) and its drift."""
        self.chains.drift.zero_()
        for _ in range(sweeps):
            self.chains.sweep(1.0, reach)
        places, proposal = self.chains.places, self._new.proposal
        positions = proposal.sites(proposal.conformations(places.torsions, places.whitened)[0])
        log_weights = np.where(places.log_p(1).isfinite().numpy(), self.log_weights.ravel(), -np.inf)
        fields = positions, places.u_new * self._new.kt, log_weights, self.signs, places.log_ratios, self.chains.drift
        return [np.asarray(field) for field in fields]


def plan(passage: Passage, pilot: Draws, sighted: list[Places], seed: np.random.SeedSequence) -> Plan | None:
    """Tune the stages on one population, or give up after `MOST_STAGES`.

    `sighted` are the walkers of searches of the new target. Without them, the particles would stride over the stages in
    which a basin that they have not seen takes over, and would seldom jump into it.
    """
    highest = float(torch.cat([places.log_ratios for places in sighted]).max())
    torsions = [passage.new.proposal.measure(pilot.positions)[0], *(places.torsions for places in sighted)]
    landmarks = Landmarks(torsions, np.random.default_rng(seed.spawn(1)[0]))

    @torch.no_grad()
    def tune() -> Plan | None:
        run, reach = _Run(passage, landmarks, pilot, slice(None), len(pilot), seed), Reach()
        stages: list[Stage] = []
        while run.progress < 1:
            if len(stages) == MOST_STAGES:
                return None
            log_ratios = run.chains.places.log_ratios.numpy()
            step = longest_step(log_ratios, _KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP)
            if (lead := highest - float(np.median(log_ratios))) > 0:
                wary = _LARGEST_GAIN * max(1 / lead, (1 - run.progress) / _NEGLIGIBLE_DEPTH)
                step = min(step, max(wary, _SHORTEST_WARY_STEP))
            run.advance(min(round(run.progress + step, 9), 1.0))
            for _ in range(1 if stages else 3):
                glided, nudged = run.chains.sweep(run.progress, reach)
                reach = Reach(
                    tuned(reach.glide, glided - _GLIDE_ACCEPTANCE), tuned(reach.nudge, nudged - _NUDGE_ACCEPTANCE)
                )
            stages.append(Stage(run.progress, reach))
        return Plan(stages, landmarks)

    with Workers(1) as workers:
        return workers.run(tune)[0]


def cross(
    passage: Passage,
    start: Draws,
    size: int,
    route: Plan,
    sweeps: int,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
) -> Crossing:
    """Carry `start`, in populations of `size`, to the new target with so many `sweeps` at each stage."""
    step = size * max(batch_size(passage.new) // size, 1)
    firsts, stages = range(0, len(start), step), route.stages

    def begin(order: tuple[int, np.random.SeedSequence]) -> _Run:
        return _Run(passage, route.landmarks, start, slice(order[0], order[0] + step), size, order[1])

    with Workers(len(firsts)) as workers:
        runs = workers.map(begin, zip(firsts, seed.spawn(len(firsts)), strict=True))
        for done, stage in enumerate(stages, 1):
            workers.map(partial(_Run.advance, progress=stage.progress), runs)
            for _ in range(sweeps):
                workers.run(*(partial(run.chains.sweep, *stage) for run in runs))
            on_progress(done / (len(stages) + WATCHED_STAGES))
        parts = workers.map(partial(_Run.finish, reach=stages[-1].reach, sweeps=WATCHED_STAGES * sweeps), runs)
    positions, energies, log_weights, signs, log_ratios, drift = map(np.concatenate, zip(*parts, strict=True))
    draws = Draws(positions, energies, log_weights, signs, start.families)
    return Crossing(draws, log_ratios, _is_significant(drift, scaled_weights(log_weights, signs), size))


def _is_significant(drift: np.ndarray, weights: np.ndarray, size: int) -> bool:
    """In equilibrium, moves change no average."""
    sums = (weights * drift).reshape(-1, size).sum(1)
    error = math.sqrt(len(sums)) * sums.std(ddof=1)
    return bool(abs(sums.sum()) > _SIGNIFICANT_DRIFT * error + _ROUNDING * abs(weights.sum()))
