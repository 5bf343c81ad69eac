"""Fits the flow map to what the warp has left, and picks its number of steps."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.flow.grids import time_grid
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.weights import MAX_NEGATIVE_SHARE, ess_fraction, negative_share
from openmmfalcon.inference.workers import Workers, torch_generator
from openmmfalcon.training.flow_fit import fit_flow_map
from openmmfalcon.training.record import TrainingRecord

_BATCH = 1024
_STEP_COUNTS = (1, 2, 4, 8, 16)
# About what one more jump adds to the time of a draw. A clock here would keep a seed from repeating a training.
_COST_OF_A_STEP = 0.12


def train_flow_map(
    target: Target,
    beta: float,
    draws: int,
    iterations: int,
    workers: Workers,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
    cycle_weight: float | None = None,
) -> None:
    """Fit the flow map, which must be the identity, to the weights of `draws` draws that do not use it."""
    proposal = target.proposal
    size = min(_BATCH, draws)

    @torch.no_grad()
    def weigh(stream: np.random.SeedSequence) -> tuple[Tensor, Tensor]:
        generator = target.generator(stream)
        points = proposal.flow.space.sample(size, generator)
        torsions, log_q = proposal.warped(points)
        _, log_w = target.complete(torsions, target.stiff_noise(size, generator))
        return points, beta * log_w - log_q

    fitting, *streams = seed.spawn(1 + draws // size)
    points, log_weights = map(torch.cat, zip(*workers.map(weigh, streams), strict=True))
    # A regression cannot use one draw that outweighs a whole batch. The estimates never see these weights.
    weights = (log_weights.softmax(0).nan_to_num(0) * len(points)).clamp_max(math.sqrt(len(points)) / 4)
    if weights.any():
        fit = partial(fit_flow_map, proposal.flow, points, weights / weights.mean(), iterations=iterations)
        workers.run(
            partial(fit, generator=target.generator(fitting), cycle_weight=cycle_weight, on_progress=on_progress)
        )


def choose_steps(
    target: Target,
    record: TrainingRecord,
    draws: int,
    seed: np.random.SeedSequence,
    counts: tuple[int, ...] = _STEP_COUNTS,
    grid: str = "uniform",
) -> None:
    """Record the step count with the most effective draws for the time, among those that all but never fold."""
    best, device = -1.0, target.proposal.times.device
    for steps in counts:
        # The same noise for every count, so that their differences stand out.
        pilot = draw(target, draws, time_grid(steps, grid).to(device), seed)
        if negative_share(pilot.log_weights, pilot.signs) > MAX_NEGATIVE_SHARE / 10 and steps < counts[-1]:
            continue
        ess = ess_fraction(pilot.log_weights, pilot.signs)
        if ess / (1 + _COST_OF_A_STEP * steps) <= best:
            break
        best, record.steps, record.ess = ess / (1 + _COST_OF_A_STEP * steps), steps, ess
        if 1 / (1 + _COST_OF_A_STEP * 2 * steps) <= best:
            break
    flow = target.proposal.flow
    with torch.no_grad():
        noise = flow.space.sample(min(_BATCH, draws), torch_generator(seed)).to(device)
        misses = flow.round_trip_error(noise, time_grid(record.steps, grid).to(device))
    record.round_trip_error = float(misses.square().mean().sqrt())
