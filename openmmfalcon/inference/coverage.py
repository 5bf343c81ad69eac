"""Checks that the model proposes every state that matters, with walkers that never see its proposals.

A high ESS cannot show this: a basin that is never drawn leaves no trace in the weights.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from openmmfalcon.inference.target import Points, Target
from openmmfalcon.inference.walkers import Walkers
from openmmfalcon.inference.weights import scaled_weights, systematic_resample
from openmmfalcon.inference.workers import Workers, torch_generator

MAX_UNCOVERED = 0.01
_POPULATIONS = 2
_BETAS = np.linspace(0.15**0.5, 1, 12) ** 2
# A point is proposed too rarely if its weight would be this many times the mean.
_TOO_HEAVY = 1000.0


class Coverage(NamedTuple):
    """The share of the target that the model proposes too rarely, and the walkers that lie there."""

    uncovered: float
    missed: Points


def check_coverage(
    target: Target, start: torch.Tensor, log_z: float, size: int, workers: Workers, seed: np.random.SeedSequence
) -> Coverage:
    """Anneal populations of `size` walkers from the torsions `start` (d, ·), and weigh them under the model.

    Resampling at each temperature removes walkers that are merely stuck, so the shares estimate the target's.
    """
    moves = 1 + target.proposal.n_soft

    @torch.no_grad()
    def anneal(stream: np.random.SeedSequence) -> Points:
        rng = np.random.default_rng(stream)
        walkers = Walkers(target, start, size, torch_generator(stream))
        log_w = walkers.wander(4 * moves, _BETAS[0])
        for beta, step in zip(_BETAS[1:], np.diff(_BETAS), strict=True):
            survivors = systematic_resample(scaled_weights(step * log_w.numpy()), size, rng)
            walkers.points = walkers.points.take(torch.from_numpy(survivors))
            log_w = walkers.wander(moves, beta)
        log_weights = log_w - target.proposal.warp.log_density(walkers.points.torsions) - log_z
        return walkers.points.take((log_weights > math.log(_TOO_HEAVY)).nonzero()[:, 0])

    missed = Points.join(workers.map(anneal, seed.spawn(_POPULATIONS)))
    return Coverage(len(missed.log_p) / (_POPULATIONS * size), missed)
