"""Relabellings, with or without a mirror, that turn each conformation into another of the same isomer.

A force field usually gives both the same energy, so every basin has copies: the two faces of a phenyl ring, or the
left- and right-handed folds of an achiral molecule. Missing one is wrong by a factor of two, and looks perfect.
"""

from typing import NamedTuple

import networkx as nx
import numpy as np

from openmmfalcon.molecule.graph import BondGraph
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.molecule.symmetry import symmetry_classes

_TRIES = 256


class Symmetries(NamedTuple):
    """Copy k of positions x (N, 3) is `hands[k] * x[orders[k]]`, with a hand of −1 for a mirror image."""

    orders: np.ndarray
    hands: np.ndarray


def find_symmetries(molecule: Molecule, positions: np.ndarray | None = None) -> Symmetries:
    """A random sample of the symmetries, which includes the identity. It is the same at every call.

    Given `positions` (N, 3) that label equivalent atoms otherwise, they lead from there to the held configuration.
    """
    start = molecule.positions if positions is None else positions
    graph, rng = molecule.chemistry.graph, np.random.default_rng(0)
    classes = symmetry_classes(graph, molecule.chemistry.kinds)
    choices = automorphism_factors(graph, classes, molecule.n_particles)
    orders = np.tile(np.arange(molecule.n_particles), (_TRIES, 1))
    hands = np.concatenate([[1], rng.choice([1, -1], _TRIES - 1)])
    for options in choices:
        orders[1:] = np.take_along_axis(orders[1:], options[rng.integers(len(options), size=_TRIES - 1)], 1)

    def copies() -> np.ndarray:
        return hands[:, None, None] * start[orders]

    # A centre or double bond that has flipped is put right by swapping two of its equivalent end atoms.
    pivots = [[centre.centre] for centre in molecule.held.centres]
    pivots += [list(torsion.atoms[1:3]) for torsion in molecule.held.torsions]
    for atoms, margins in zip(pivots, molecule.held.margins(copies()), strict=True):
        if twins := next(filter(None, map(molecule.chemistry.twin_ends, atoms)), None):
            flipped = np.flatnonzero(margins < 0)[:, None]
            orders[flipped, twins] = orders[flipped, twins[::-1]]
    kept = molecule.held.contains(copies())
    return Symmetries(orders[kept], hands[kept])


def automorphism_factors(graph: BondGraph, classes: dict[int, int], n_particles: int) -> list[np.ndarray]:
    """Lists of automorphisms such that the product of one from each list is any automorphism, all equally often.

    Each list sends one atom to each of its possible images, while the atoms of the earlier lists stay put.
    """
    choices = []
    while cell := _first_cell(classes):
        images = (_match(graph, classes, cell[0], other) for other in cell[1:])
        options = [{}, *filter(None, images)]
        choices.append(np.array([[image.get(atom, atom) for atom in range(n_particles)] for image in options]))
        classes = symmetry_classes(graph, classes | {cell[0]: -1})
    return choices


def _first_cell(classes: dict[int, int]) -> list[int]:
    cells: dict[int, list[int]] = {}
    for atom, number in classes.items():
        cells.setdefault(number, []).append(atom)
    return next((cell for cell in cells.values() if len(cell) > 1), [])


def _match(graph: BondGraph, classes: dict[int, int], a: int, b: int) -> dict[int, int] | None:
    """An automorphism that keeps `classes` and sends a to b, if there is one."""
    first, second = nx.Graph(graph.bonds), nx.Graph(graph.bonds)
    nx.set_node_attributes(first, classes | {a: -1}, "class")
    nx.set_node_attributes(second, classes | {b: -1}, "class")
    return nx.vf2pp_isomorphism(first, second, "class")
