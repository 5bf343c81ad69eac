"""Searches for the states that matter, which never use the flow map: annealed walkers, and quenched dynamics."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.dynamics import langevin, quench
from openmmfalcon.inference.target import Points, Target
from openmmfalcon.inference.walkers import Walkers
from openmmfalcon.inference.weights import bennett, longest_step, overlap, scaled_weights, systematic_resample
from openmmfalcon.molecule.automorphisms import Symmetries
from openmmfalcon.molecule.molecule import Molecule

# A basin that dynamics finds is taken to matter if its mean energy is at most this many kT above the ensemble's.
RELEVANT_ENERGY = 3.0
# Annealing lags, so its estimate of a log mass is too low.
MASS_MARGIN = 2.0

_HOTTEST = 0.15
_BINS, _FEWEST_SHARED = 24, 3
# The steps of β are as long as keeps this share of the ESS, so a rugged surface gets more of them.
_KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP = 0.9, 0.015, 0.15
_WARM_BETAS = (_HOTTEST, _HOTTEST, 0.25, 0.35, 0.5)
# A quench leaves a replica's mean energy uncertain by a few kT, so the promising ones run on.
_ENERGY_NOISE, _CONFIRMING_STEPS = 3.0, 900
# A folded start structure may be in a basin that no search would find again. Each replica there counts for this share.
_UNHEATED, _UNHEATED_SHARE, _WARMING_STEPS = 4, 0.01, 300


class Finds(NamedTuple):
    """Walkers, with estimates of ln ∫ exp(−u) and of the mean of u over the states that they are in.

    `votes` (B,) is how many walkers each one counts for.
    """

    points: Points
    log_mass: float
    mean_energy: float
    votes: Tensor


def annealed(
    target: Target, molecule: Molecule, symmetries: Symmetries, size: int, seed: np.random.SeedSequence
) -> Finds:
    """Population annealing. Resampling removes walkers that are merely stuck, so shares estimate the target's."""
    rng, moves = np.random.default_rng(seed), 1 + target.proposal.n_soft
    walkers = Walkers(target, target.proposal.measure(molecule.positions[None])[0], size, target.generator(seed))
    beta = _HOTTEST
    walkers.wander(3 * moves, beta)
    log_mass = _hot_log_mass(walkers, moves)
    log_w = walkers.wander(1, beta).numpy(force=True)
    while beta < 1:
        step = min(longest_step(log_w, _KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP), 1 - beta)
        log_mass += float(np.logaddexp.reduce(step * log_w)) - math.log(size)
        survivors = torch.as_tensor(systematic_resample(scaled_weights(step * log_w), size, rng), device=target.device)
        walkers.points, beta = walkers.points.take(survivors), round(beta + step, 9)
        for _ in range(2):
            walkers.relax(beta)
        log_w = walkers.wander(moves, beta).numpy(force=True)
    walkers.swap(symmetries)
    energies = target.scorer.energies(walkers.positions(), threads=1)
    return Finds(walkers.points, log_mass, float(energies.mean()) / target.kt, torch.ones_like(energies))


@torch.no_grad()
def quenched(
    target: Target, molecule: Molecule, size: int, highest_energy: float, seed: np.random.SeedSequence
) -> Finds:
    """`size` replicas of tempered dynamics, and a few that stay unheated in the start structure's own basin.

    Those that end in a basin above `highest_energy` get no density. A deep, narrow fold is found far more rarely than
    it is populated, so a replica's vote grows as its energy falls: by half the Boltzmann exponent, since entropy tends
    to make up for the rest.
    """
    generator, constraints = target.generator(seed), molecule.constraints
    start = target.proposal.stiff.centre.new_tensor(molecule.positions)[None]
    positions, _ = langevin(target, start.repeat(_UNHEATED, 1, 1), constraints, [target.kt] * _WARMING_STEPS, generator)
    rows = torch.arange(_UNHEATED, device=target.device)
    if size:
        cooled, history = quench(target, _starts(target, start, size, generator), constraints, generator)
        lowest, promising = history.mean(0).nan_to_num(math.inf).topk(math.ceil(size / 2), largest=False)
        positions = torch.cat([positions, cooled])
        rows = torch.cat([rows, _UNHEATED + promising[lowest < highest_energy + _ENERGY_NOISE]])
    positions[rows], history = langevin(
        target, positions[rows], constraints, [target.kt] * _CONFIRMING_STEPS, generator
    )
    energies = history.new_full((len(positions),), math.inf).index_copy_(0, rows, history.mean(0).nan_to_num(math.inf))
    points = target.score_positions(positions)
    log_p = points.log_p.where(energies < highest_energy, -math.inf)
    votes = ((highest_energy - RELEVANT_ENERGY - energies) / 2).exp()
    votes[:_UNHEATED] *= _UNHEATED_SHARE * len(votes)
    return Finds(points._replace(log_p=log_p), math.inf, highest_energy, votes.clamp_max(len(votes)))


def _starts(target: Target, start: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Thirds: hot walkers, whose torsions are anywhere; the model's own folds; and the start structure itself."""
    proposal, third = target.proposal, size // 3
    hot = Walkers(target, proposal.measure(start)[0], third, generator)
    for beta in _WARM_BETAS:
        hot.wander(1 + proposal.n_soft, beta)
    levels = torch.rand(proposal.n_soft, third, generator=generator, dtype=start.dtype, device=start.device)
    known = Walkers(target, proposal.warp(levels)[0], third, generator)
    known.wander(5, 1.0)
    return torch.cat([hot.positions(), known.positions(), start.expand(size - 2 * third, -1, -1)])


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
    within = torch.rand(drawn.shape, generator=walkers.generator, dtype=counts.dtype, device=counts.device)
    torsions = (drawn + within) * width - math.pi
    _, log_w = target.complete(torsions, target.stiff_noise(size, walkers.generator))
    densities = counts / counts.sum(1, keepdim=True) / width
    log_reference = densities.gather(1, torch.cat([bins(walkers.points.torsions), drawn], 1)).log().sum(0)
    log_ratios = (_HOTTEST * torch.cat([own_log_w, log_w]) - log_reference).numpy(force=True)
    log_mass = bennett(log_ratios)
    return log_mass if overlap(log_ratios - log_mass) * size >= _FEWEST_SHARED else math.inf
