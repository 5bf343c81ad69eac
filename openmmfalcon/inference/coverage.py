"""Checks that the model proposes every state that matters, by searches that never see its proposals.

A high ESS cannot show this: a basin that is never drawn leaves no trace in the weights.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.diagnostics import HEAVY_WEIGHTS
from openmmfalcon.inference.dynamics import quench
from openmmfalcon.inference.target import Points, Target
from openmmfalcon.inference.walkers import Walkers
from openmmfalcon.inference.weights import Draws, scaled_weights, systematic_resample
from openmmfalcon.inference.workers import Workers, torch_generator
from openmmfalcon.molecule.molecule import Molecule

_BETAS = np.linspace(0.15**0.5, 1, 12) ** 2
# A basin that dynamics finds is taken to matter if its mean energy is at most this many kT above the ensemble's.
_RELEVANT_ENERGY = 3.0


class Coverage(NamedTuple):
    """The shares of a search's walkers above each of `HEAVY_WEIGHTS`, and the walkers above the last."""

    heavy_shares: list[float]
    missed: Points


def check_coverage(
    target: Target, molecule: Molecule, pilot: Draws, size: int, with_dynamics: bool, seed: np.random.SeedSequence
) -> Coverage:
    """Search with `size` Monte Carlo walkers, and optionally with dynamics. `pilot` holds draws of the model."""
    log_z = float(np.logaddexp.reduce(pilot.log_weights) - math.log(len(pilot)))
    weights = scaled_weights(pilot.log_weights)
    mean_energy = np.average(pilot.energies[weights > 0], weights=weights[weights > 0]) if weights.any() else np.inf
    streams = seed.spawn(3)
    searches = [partial(_annealed, target, molecule, size // 2, stream) for stream in streams[:2]]
    if with_dynamics:
        highest = mean_energy / target.kt + _RELEVANT_ENERGY
        searches.insert(0, partial(_quenched, target, molecule, size // 3, highest, streams[2]))

    @torch.no_grad()
    def search_for_misses(search: partial[tuple[Points, int]]) -> Coverage:
        points, total = search()
        if not len(points.log_p):
            return Coverage([0.0] * len(HEAVY_WEIGHTS), points)
        stiff, warp = target.proposal.stiff, target.proposal.warp
        log_q = stiff.inverse(points.whitened, stiff.condition(points.torsions))[1] + warp.log_density(points.torsions)
        # A point so far out that its density overflows is as heavy as can be.
        log_w = (points.log_p - log_q - log_z).nan_to_num(math.inf).where(points.log_p.isfinite(), -math.inf)
        heavy = log_w > log_w.new_tensor(HEAVY_WEIGHTS).log()[:, None]
        return Coverage([count / total for count in heavy.sum(1).tolist()], points.take(heavy[-1].nonzero()[:, 0]))

    with Workers(len(searches)) as workers:
        results = workers.map(search_for_misses, searches)
    shares = np.mean([result.heavy_shares for result in results[-2:]], 0)
    if with_dynamics:
        # Its shares are not the target's, so it only counts where a basin is missed outright.
        shares = np.maximum(shares, results[0].heavy_shares[-1])
    return Coverage(shares.tolist(), Points.join([result.missed for result in results]))


def _annealed(target: Target, molecule: Molecule, size: int, seed: np.random.SeedSequence) -> tuple[Points, int]:
    """Population annealing. Resampling removes walkers that are merely stuck, so shares estimate the target's."""
    rng, moves = np.random.default_rng(seed), 1 + target.proposal.n_soft
    walkers = Walkers(target, target.proposal.measure(molecule.positions[None])[0], size, torch_generator(seed))
    log_w: Tensor = walkers.wander(4 * moves, _BETAS[0])
    for beta, step in zip(_BETAS[1:], np.diff(_BETAS), strict=True):
        survivors = systematic_resample(scaled_weights(step * log_w.numpy()), size, rng)
        walkers.points = walkers.points.take(torch.from_numpy(survivors))
        log_w = walkers.wander(moves, beta)
    return walkers.points, size


def _quenched(
    target: Target, molecule: Molecule, size: int, highest_energy: float, seed: np.random.SeedSequence
) -> tuple[Points, int]:
    """The replicas of tempered dynamics that end in basins of low energy."""
    positions, mean_energies = quench(target, molecule.positions, molecule.constraints, size, torch_generator(seed))
    torsions, stiff_coordinates = target.proposal.measure(positions.nan_to_num().numpy())
    points = target.score(torsions, target.proposal.stiff.whiten(stiff_coordinates))
    return points.take((mean_energies < highest_energy).nonzero()[:, 0]), size
