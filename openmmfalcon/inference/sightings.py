"""Checks that reweighted draws hold every basin of their new target, by searches that never see the draws.

The weights cannot show this: a basin that the old target never visited leaves no trace in them. So the searches'
walkers and the draws are sorted into the same cells, and a cell that holds far more of the walkers counts as missed.
The cells are ranges of each torsion, and the tails of the new energy and of ln(p_new / p_old). That ratio is large in
any basin that matters only to the new target, whatever its shape.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from openmmfalcon.inference import columns
from openmmfalcon.inference.diagnostics import MAX_UNCOVERED
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.inference.landmarks import Landmarks
from openmmfalcon.inference.passage import Chains, Passage, Places, Reach
from openmmfalcon.inference.searches import MASS_MARGIN, RELEVANT_ENERGY, annealed, quenched
from openmmfalcon.inference.target import Points, Target
from openmmfalcon.inference.weights import Draws, systematic_resample
from openmmfalcon.molecule.automorphisms import find_symmetries
from openmmfalcon.molecule.molecule import Molecule

_BINS = 12
_TAILS = (0.98, 0.998, 1.0)
_COMPARED_DRAWS = 20_000
# How many times the draws' share a cell may hold: of walkers near equilibrium, and of those that only show it exists.
_ROUGHLY, OUTRIGHT = 10.0, 1000.0
# A cell with a share of this many effective draws can be empty by chance, or hold too many walkers.
_CHANCE_DRAWS = 10
# Among few walkers, one or two that stray into an empty cell would pass for a basin.
_STRAY_WALKERS = 2.5
_SETTLING_SWEEPS = 3
_MOST_ANNEALING_STEPS, _STEPS_OF_DYNAMICS = 65, 2500


class Sightings(NamedTuple):
    """Walkers of one search.

    Attributes:
        shares: The part of the new target that each stands for, from the draws' ln Z and mean of u.
        tolerance, strays: A cell may hold so many times the draws' share, and this share besides.
    """

    places: Places
    shares: Callable[[float, float], np.ndarray]
    tolerance: float
    strays: float = 0.0


def calls_of_a_walker(passage: Passage, with_dynamics: bool) -> int:
    """The most energy calls that `search` takes for each walker."""
    annealing = _MOST_ANNEALING_STEPS * (passage.new.proposal.n_soft + 6) + _SETTLING_SWEEPS * passage.calls_of_a_sweep
    return annealing + with_dynamics * _STEPS_OF_DYNAMICS // 3


@torch.no_grad()
def search(
    passage: Passage, molecule: Molecule, size: int, with_dynamics: bool, seed: np.random.SeedSequence
) -> list[Sightings]:
    """Anneal `size` walkers on the new target, and quench a third as many replicas of dynamics."""
    streams = seed.spawn(3)
    finds = annealed(passage.new, molecule, find_symmetries(molecule), size, streams[0])
    walkers = _settled(passage, finds.points, streams[1])
    mean_energy = float(walkers.u_new.nanmedian())

    def of_walkers(log_z: float, mean_of_draws: float) -> np.ndarray:
        # A search can end in a shallower funnel than the draws'. Either measure alone could wrongly say so.
        log_relevance = max(finds.log_mass + MASS_MARGIN - log_z, mean_of_draws - mean_energy)
        return np.full(size, math.exp(min(0.0, log_relevance)) / size)

    found = Sightings(walkers, of_walkers, _ROUGHLY, max(_STRAY_WALKERS / size - MAX_UNCOVERED, 0.0))
    if not with_dynamics:
        return [found]
    points, _, _, votes = quenched(passage.new, molecule, size // 3, mean_energy + RELEVANT_ENERGY, streams[2])
    rows = points.log_p.isfinite().nonzero()[:, 0]
    replicas = columns.take(passage.place(points.torsions, points.whitened), rows)

    def of_replicas(log_z: float, mean_of_draws: float) -> np.ndarray:
        # The votes are counted from the walkers' mean energy, and the draws may lie deeper.
        log_votes = votes[rows].log().numpy() + min(mean_of_draws - mean_energy, 0.0) / 2
        return np.exp(log_votes) * (log_votes > -RELEVANT_ENERGY / 2) / len(votes)

    return [found, Sightings(replicas, of_replicas, OUTRIGHT)]


def missed_share(
    found: list[Sightings], target: Target, draws: Draws, estimator: Estimator, log_ratios: np.ndarray
) -> float:
    """How much of the new target, at least, the searches find where `draws` all but are not."""
    rows = systematic_resample(estimator.weights, _COMPARED_DRAWS, np.random.default_rng(0))
    torsions, energies = target.proposal.measure(draws.positions[rows])[0].numpy(), draws.energies[rows] / target.kt
    missed = 0.0
    for places, shares_given, tolerance, strays in found:
        shares = shares_given(estimator.log_z, float(energies.mean()))
        cells = [
            *_ranges(places.torsions.numpy(), shares, torsions),
            *_tails(places.log_ratios.numpy(), shares, log_ratios[rows]),
            *_tails(-places.u_new.numpy(), shares, -energies),
        ]
        missed = max(missed, *(sighted - tolerance * drawn - strays for sighted, drawn in cells))
    return min(max(missed - _CHANCE_DRAWS / estimator.ess, 0.0), 1.0)


def _settled(passage: Passage, points: Points, seed: np.random.SeedSequence) -> Places:
    """Annealing leaves the stiff coordinates too hot."""
    landmarks = Landmarks([points.torsions], np.random.default_rng(seed))
    chains = Chains(passage, passage.place(points.torsions, points.whitened), landmarks, seed)
    for _ in range(_SETTLING_SWEEPS):
        chains.sweep(1.0, Reach())
    return chains.places


def _ranges(sighted: np.ndarray, shares: np.ndarray, drawn: np.ndarray) -> Iterator[tuple[float, float]]:
    """The walkers' and the draws' shares of each range of each torsion, from angles (d, ·)."""
    for of_walkers, of_draws in zip(sighted, drawn, strict=True):
        walkers = np.histogram(of_walkers, _BINS, (-math.pi, math.pi), weights=shares)[0]
        yield from zip(walkers, np.histogram(of_draws, _BINS, (-math.pi, math.pi))[0] / len(of_draws), strict=True)


def _tails(sighted: np.ndarray, shares: np.ndarray, drawn: np.ndarray) -> Iterator[tuple[float, float]]:
    """As `_ranges`, above the upper quantiles of one variable in units of kT."""
    # The margin keeps rounding out where the variable is constant, or has only a few values.
    for threshold in np.quantile(drawn, _TAILS) + 0.1:
        yield float(shares[sighted > threshold].sum()), float((drawn > threshold).mean())
