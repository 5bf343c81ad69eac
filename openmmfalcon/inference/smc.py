"""Sequential Monte Carlo from the proposal to the target, in the model's latent space.

The latent point is the model's normal noise, and the tempered densities are N(noise) |w|^β. Between temperatures,
particles are reweighted, resampled within independent populations, and moved by two Metropolis-corrected moves:

- Hamiltonian dynamics of the stiff noise at fixed torsions, which needs forces but no flow-map Jacobian;
- a step of the soft noise, after which the sign of the determinant is computed again.

A pilot run that is thrown away fixes the temperatures and step sizes, so the estimate of Z stays unbiased.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.importance import Batch, batch_size, collect
from openmmfalcon.inference.particles import Particles
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.weights import Draws, longest_step
from openmmfalcon.inference.workers import Workers

# An SMC draw costs about 20 plain ones and has an ESS near 0.5, so it is the quicker way below a plain ESS of 0.025.
# Up to twice that, plain weights have tails too heavy to trust.
LEAST_PLAIN_ESS = 0.05

_FEWEST_POPULATIONS = 64
_LARGEST_POPULATION = 256
_PILOT_SIZE = 1024
# The pilot lowers the temperature as far as keeps this share of the ESS.
_KEPT_ESS = 0.9
_SHORTEST_STEP, _LONGEST_STEP = 0.02, 0.5
_STIFF_ACCEPTANCE, _SOFT_ACCEPTANCE = 0.8, 0.35


@dataclass(frozen=True)
class Stage:
    """A temperature, and the angles by which the moves there turn the stiff and the soft noise."""

    beta: float
    stiff_angle: float
    soft_angle: float


def plan(target: Target, times: Tensor, seed: np.random.SeedSequence) -> list[Stage]:
    """Tune the stages on a pilot run."""

    @torch.no_grad()
    def pilot() -> list[Stage]:
        run = Particles.drawn(target, times, min(_PILOT_SIZE, batch_size(target)), seed)
        stages: list[Stage] = []
        beta, stiff_angle, soft_angle = 0.0, 0.6, 0.5
        while beta < 1:
            log_w = run.state.log_w.numpy(force=True)
            step = longest_step(log_w, _KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP)
            # A short last step would cost as much as any other.
            step = 1 - beta if 1 - beta < 1.3 * step else step
            run.resample(step * log_w[None])
            beta = 1.0 if step == 1 - beta else beta + step
            for _ in range(2):
                stiff_angle = tuned(stiff_angle, run.move_stiff(beta, stiff_angle) - _STIFF_ACCEPTANCE)
                soft_angle = tuned(soft_angle, run.move_flow(beta, soft_angle) - _SOFT_ACCEPTANCE)
            stages.append(Stage(beta, stiff_angle, soft_angle))
        return stages

    with Workers(1) as workers:
        return workers.run(pilot)[0]


def refine(
    target: Target,
    n: int,
    times: Tensor,
    stages: list[Stage],
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
    executor: Any = None,
) -> Draws:
    """`n` draws in independent populations, whose labels are the draws' families."""
    size = min(2 ** int(math.log2(max(n / _FEWEST_POPULATIONS, 1))), _LARGEST_POPULATION, batch_size(target))
    temper = partial(_temper, target, times, stages, size)
    return collect(target, n, temper, seed, on_progress, families=np.arange(n) // size, executor=executor)


@torch.no_grad()
def _temper(
    target: Target, times: Tensor, stages: list[Stage], size: int, count: int, stream: np.random.SeedSequence
) -> Batch:
    """`count` draws, in populations of `size`."""
    populations = math.ceil(count / size)
    run = Particles.drawn(target, times, populations * size, stream)
    log_weights, beta = np.zeros((populations, size)), 0.0
    for stage in stages:
        increment = (stage.beta - beta) * run.state.log_w.numpy(force=True).reshape(log_weights.shape)
        log_weights, beta = run.resample(log_weights + increment), stage.beta
        run.move_flow(beta, stage.soft_angle)
        run.move_stiff(beta, stage.stiff_angle)
    # A random part of the last population is as unbiased as the whole of it.
    rows = np.arange(populations * size)
    np.random.default_rng(stream.spawn(1)[0]).shuffle(rows[-size:])
    run.keep(rows[:count])
    positions = run.positions()
    energies = target.scorer.energies(positions, threads=1)
    return Batch(positions, energies, torch.from_numpy(log_weights.ravel()[rows[:count]]), run.state.signs)


def tuned(angle: float, surplus: float) -> float:
    """A longer step after too many acceptances, and a shorter one after too few."""
    return min(angle * math.exp(1.5 * surplus), math.pi / 2)
