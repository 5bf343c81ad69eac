"""Every symmetry of the skeleton that an ensemble has, with or without a mirror."""

import math
from typing import TYPE_CHECKING

import numpy as np

from openmmfalcon.analysis.motions import Motion, Torsion
from openmmfalcon.analysis.selection import weighted_sample
from openmmfalcon.errors import FalconError
from openmmfalcon.inference.weights import effective_count
from openmmfalcon.molecule.automorphisms import Symmetries, automorphism_factors
from openmmfalcon.molecule.graph import BondGraph

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble

MOST_AUTOMORPHISMS = 100_000
_SAMPLE = 4000
# How far ⟨exp iθ⟩ may differ between equivalent dihedrals, beyond noise: force fields break symmetry a little.
_LEEWAY = 0.15
_NOISE = 6.0
# A flipped centre or double bond moves it by 1.7 or more, which must show even through the noise of few draws.
_LARGEST_DIFFERENCE = 1.0


def ensemble_symmetries(
    ensemble: "Ensemble", graph: BondGraph, classes: dict[int, int], dihedrals: list[Torsion]
) -> Symmetries:
    """The automorphisms of the graph, and their mirror images, under which each of `dihedrals` keeps its mean.

    An ensemble does not know its held configuration, but it shows it: a copy that is another isomer, or that a
    restraint makes unlikely, changes the mean of some dihedral.
    """
    draws = ensemble._draws
    orders = np.arange(draws.positions.shape[1], dtype=np.int32)[None]
    factors = automorphism_factors(graph, classes, orders.shape[1])
    if math.prod(map(len, factors)) > MOST_AUTOMORPHISMS:
        raise FalconError(
            f"This molecule has more than {MOST_AUTOMORPHISMS:,} symmetries, too many to merge its conformers. "
            "Define the states as masks, and pass them to average or free_energy_difference."
        )
    for factor in factors:
        orders = orders[:, factor].reshape(-1, orders.shape[1])
    found = Symmetries(np.concatenate([orders, orders]), np.repeat([1, -1], len(orders)))

    rows, weights = weighted_sample(ensemble, _SAMPLE)
    independent = effective_count(np.bincount(draws.family_indices()[rows], weights))
    tolerance = min(_LEEWAY + _NOISE / math.sqrt(min(independent, ensemble.ess)), _LARGEST_DIFFERENCE)
    for dihedral in dihedrals:
        images, which = images_of(dihedral, found)
        means = np.array([dihedral.coordinates(draws.positions, rows, *image)[0] @ weights for image in images])
        # The identity comes first.
        found = only(found, abs(means - means[which[0]])[which] < tolerance)
    return found


def images_of(motion: Motion, symmetries: Symmetries) -> tuple[list[tuple[tuple[int, ...], int]], np.ndarray]:
    """The distinct (atoms, hand) on which the copies measure a motion, and which of them each copy uses."""
    table = np.column_stack([symmetries.orders[:, motion.atoms], symmetries.hands])
    distinct, which = np.unique(table, axis=0, return_inverse=True)
    return [(tuple(row[:-1]), row[-1]) for row in distinct.tolist()], which.ravel()


def keeping(symmetries: Symmetries, motions: list[Motion]) -> Symmetries:
    """Those symmetries that turn these motions into each other."""
    pivots = {motion.pivots for motion in motions}
    for each in pivots:
        images = symmetries.orders[:, list(each)].tolist()
        symmetries = only(symmetries, np.array([frozenset(image) in pivots for image in images]))
    return symmetries


def only(symmetries: Symmetries, kept: np.ndarray) -> Symmetries:
    return Symmetries(symmetries.orders[kept], symmetries.hands[kept])
