"""Checks that the model proposes every state that matters, by searches that never see its proposals.

A high ESS cannot show this: a basin that is never drawn leaves no trace in the weights.
"""

import copy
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
from openmmfalcon.inference.weights import Draws, bennett, longest_step, overlap, scaled_weights, systematic_resample
from openmmfalcon.inference.workers import Workers, torch_generator
from openmmfalcon.molecule.automorphisms import Symmetries
from openmmfalcon.molecule.molecule import Molecule

_HOTTEST = 0.15
_BINS, _FEWEST_SHARED = 24, 3
# The steps of β are as long as keeps this share of the ESS, so a rugged surface gets more of them.
_KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP = 0.9, 0.015, 0.15
# A basin that dynamics finds is taken to matter if its mean energy is at most this many kT above the ensemble's.
_RELEVANT_ENERGY = 3.0
# Annealing lags, so its estimate of a log mass is too low.
_MASS_MARGIN = 2.0


class Coverage(NamedTuple):
    """The shares of walkers above each of `HEAVY_WEIGHTS`, and the walkers above the last."""

    heavy_shares: list[float]
    missed: Points


class _Finds(NamedTuple):
    """Walkers, with estimates of ln ∫ exp(−u) and of the mean of u over the states that they are in."""

    points: Points
    log_mass: float
    mean_energy: float


def check_coverage(
    target: Target,
    molecule: Molecule,
    symmetries: Symmetries,
    pilot: Draws,
    size: int,
    replicas: int,
    seed: np.random.SeedSequence,
) -> Coverage:
    """Search with `size` Monte Carlo walkers and with `replicas` of dynamics. `pilot` holds draws of the model."""
    log_z = float(np.logaddexp.reduce(pilot.log_weights) - math.log(len(pilot)))
    weights = scaled_weights(pilot.log_weights)
    mean_energy = float(weights @ np.where(weights > 0, pilot.energies, 0) / max(weights.sum(), 1)) / target.kt
    streams = seed.spawn(3)
    # Walkers move best with the trained stiff stage, but it also steers them to the basins that it was trained on.
    impartial = Target(copy.deepcopy(target.proposal), target.scorer, target.kt)
    for parameter in impartial.proposal.stiff.parameters():
        parameter.data.zero_()
    searches = [
        partial(_annealed, target, molecule, symmetries, size // 2, streams[0]),
        partial(_annealed, impartial, molecule, symmetries, size // 2, streams[1]),
    ]
    if replicas:
        searches.insert(0, partial(_quenched, target, molecule, replicas, mean_energy + _RELEVANT_ENERGY, streams[2]))

    @torch.no_grad()
    def search_and_weigh(search: partial[_Finds]) -> Coverage:
        finds = search()
        points, stiff, warp = finds.points, target.proposal.stiff, target.proposal.warp
        log_q = stiff.inverse(points.whitened, stiff.condition(points.torsions))[1] + warp.log_density(points.torsions)
        # A point so far out that its density overflows is as heavy as can be.
        log_w = (points.log_p - log_q - log_z).nan_to_num(math.inf).where(points.log_p.isfinite(), -math.inf)
        heavy = log_w > log_w.new_tensor(HEAVY_WEIGHTS).log()[:, None]
        # A search can end in a shallower funnel than the model's. Either measure alone could wrongly say so.
        log_relevance = max(finds.log_mass + _MASS_MARGIN - log_z, mean_energy - finds.mean_energy)
        shares = heavy.double().mean(1) * math.exp(min(0.0, log_relevance))
        return Coverage(shares.tolist(), points.take(heavy[-1].nonzero()[:, 0]))

    with Workers(len(searches)) as workers:
        results = workers.map(search_and_weigh, searches)
    shares = np.mean([result.heavy_shares for result in results[-2:]], 0)
    if replicas:
        # Its shares are not the target's, so dynamics only counts where a basin is missed outright.
        shares = np.maximum(shares, results[0].heavy_shares[-1])
    return Coverage(shares.tolist(), Points.join([result.missed for result in results]))


def _annealed(
    target: Target, molecule: Molecule, symmetries: Symmetries, size: int, seed: np.random.SeedSequence
) -> _Finds:
    """Population annealing. Resampling removes walkers that are merely stuck, so shares estimate the target's."""
    rng, moves = np.random.default_rng(seed), 1 + target.proposal.n_soft
    walkers = Walkers(target, target.proposal.measure(molecule.positions[None])[0], size, torch_generator(seed))
    beta = _HOTTEST
    walkers.wander(3 * moves, beta)
    log_mass = _hot_log_mass(walkers, moves)
    log_w = walkers.wander(1, beta).numpy()
    while beta < 1:
        step = min(longest_step(log_w, _KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP), 1 - beta)
        log_mass += float(np.logaddexp.reduce(step * log_w)) - math.log(size)
        survivors = systematic_resample(scaled_weights(step * log_w), size, rng)
        walkers.points, beta = walkers.points.take(torch.from_numpy(survivors)), round(beta + step, 9)
        for _ in range(2):
            walkers.relax(beta)
        log_w = walkers.wander(moves, beta).numpy()
    walkers.swap(symmetries)
    positions, _ = target.proposal.conformations(walkers.points.torsions, walkers.points.whitened)
    return _Finds(walkers.points, log_mass, float(target.scorer.energies(positions, threads=1).mean()) / target.kt)


def _hot_log_mass(walkers: Walkers, moves: int) -> float:
    """ln ∫ N(ε) w^β at the hottest β, or +∞ if it cannot be told. The reference is the product of the marginals."""
    target, (dimension, size) = walkers.target, walkers.points.torsions.shape
    if not dimension:
        return math.inf
    width = math.tau / _BINS

    def bins(torsions: Tensor) -> Tensor:
        return ((torsions + math.pi) / width).long().clamp(0, _BINS - 1)

    counts = torch.stack([each.bincount(minlength=_BINS) for each in bins(walkers.points.torsions)]).float() + 0.5
    # The walkers move on, so that the histograms are not fitted to them.
    own_log_w = walkers.wander(2 * moves, _HOTTEST)
    drawn = counts.multinomial(size, True, generator=walkers.generator)
    within = torch.rand(drawn.shape, generator=walkers.generator, dtype=torch.float32)
    torsions = (drawn + within) * width - math.pi
    _, log_w = target.complete(torsions, target.stiff_noise(size, walkers.generator))
    densities = counts / counts.sum(1, keepdim=True) / width
    log_reference = densities.gather(1, torch.cat([bins(walkers.points.torsions), drawn], 1)).log().sum(0)
    log_ratios = (_HOTTEST * torch.cat([own_log_w, log_w]) - log_reference).numpy()
    log_mass = bennett(log_ratios)
    return log_mass if overlap(log_ratios - log_mass) * size >= _FEWEST_SHARED else math.inf


def _quenched(
    target: Target, molecule: Molecule, size: int, highest_energy: float, seed: np.random.SeedSequence
) -> _Finds:
    """The replicas of tempered dynamics. Those that end in a basin of high energy get no density."""
    positions, mean_energies = quench(target, molecule.positions, molecule.constraints, size, torch_generator(seed))
    points = target.score_positions(positions.numpy())
    log_p = points.log_p.where(mean_energies < highest_energy, -math.inf)
    return _Finds(points._replace(log_p=log_p), math.inf, highest_energy)
