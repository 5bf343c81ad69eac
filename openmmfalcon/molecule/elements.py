"""What each particle is: from the topology, or from its mass with hydrogen repartitioning undone."""

from typing import NamedTuple

import numpy as np
from openmm import app, unit

from openmmfalcon.molecule.graph import BondGraph

# Single-bond radii in nm, for bonds that the System has no length for.
COVALENT_RADII = {
    "H": 0.032, "B": 0.085, "C": 0.075, "N": 0.071, "O": 0.065, "F": 0.060, "Si": 0.112, "P": 0.107, "S": 0.104,
    "Cl": 0.101, "Ge": 0.120, "As": 0.119, "Se": 0.119, "Br": 0.118, "Sn": 0.139, "Te": 0.138, "I": 0.138,
}  # fmt: skip
_HYDROGEN_MASS = 1.008
_HEAVIEST_HYDROGEN = 5.1


class AtomKind(NamedTuple):
    """An element, or None for a bead, and the number of hydrogens that a united atom has absorbed."""

    symbol: str | None
    implicit_hydrogens: int = 0


_BEAD = AtomKind(None)
_UNITED = [AtomKind(symbol, n) for symbol, most in (("C", 3), ("N", 3), ("O", 1), ("S", 1)) for n in range(1, most + 1)]
_MASSES = {
    kind: app.Element.getBySymbol(kind.symbol).mass.value_in_unit(unit.dalton)
    + kind.implicit_hydrogens * _HYDROGEN_MASS
    for kind in [*map(AtomKind, COVALENT_RADII), *_UNITED]
}


def find_kinds(graph: BondGraph, masses: np.ndarray, topology: app.Topology | None) -> dict[int, AtomKind]:
    """The kind of each real atom."""
    kinds = _from_masses(graph, masses)
    for atom in topology.atoms() if topology is not None else ():
        if atom.element is not None and atom.index in kinds:
            symbol = "H" if atom.element.atomic_number == 1 else atom.element.symbol
            if kinds[atom.index].symbol != symbol:
                kinds[atom.index] = AtomKind(symbol)
    return kinds


def _from_masses(graph: BondGraph, masses: np.ndarray) -> dict[int, AtomKind]:
    hydrogens = {
        atom
        for atom, bonded in graph.neighbours.items()
        if len(bonded) == 1 and 0.9 < masses[atom] < _HEAVIEST_HYDROGEN
    }
    heavy = [atom for atom in graph.neighbours if atom not in hydrogens]
    lent = {atom: sum(masses[h] - _HYDROGEN_MASS for h in graph.neighbours[atom] if h in hydrogens) for atom in heavy}
    repartitioned = {atom: _nearest_kind(masses[atom] + lent[atom]) for atom in heavy}
    deuterated = {atom: _nearest_kind(masses[atom]) for atom in heavy}
    # One reading serves the whole molecule: alone, a repartitioned NH nitrogen can weigh as much as a carbon.
    kinds = max(repartitioned, deuterated, key=lambda kinds: sum(map(_plausibility, kinds.values())))
    unknown = sum(kind.symbol in (None, "H") for kind in kinds.values())
    if 2 * unknown >= len(heavy) or (unknown and not hydrogens):
        return dict.fromkeys(graph.neighbours, _BEAD)  # A toy model, whose masses match elements only by chance.
    return {atom: kinds.get(atom, AtomKind("H")) for atom in graph.neighbours}


def _nearest_kind(mass: float) -> AtomKind:
    kind = min(_MASSES, key=lambda kind: abs(_MASSES[kind] - mass))
    return kind if abs(_MASSES[kind] - mass) < max(0.015, 5e-4 * mass) else _BEAD


def _plausibility(kind: AtomKind) -> int:
    return 0 if kind.symbol is None else 1 if kind.implicit_hydrogens else 2
