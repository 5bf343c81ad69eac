"""Decide what is held: which centres and torsions, and at what values."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.chemistry import STRAIGHT_ANGLE, Chemistry
from openmmfalcon.molecule.graph import Pair
from openmmfalcon.molecule.held import HeldCentre, HeldTorsion, TorsionKind
from openmmfalcon.molecule.peptides import find_peptide_bonds
from openmmfalcon.molecule.potential import Potential
from openmmfalcon.molecule.symmetry import Pivot, find_stereogenic, symmetry_classes

# In kJ/mol, and the same at every temperature so that the molecule is too. Peptide bonds have 60 to 90.
HIGH_BARRIER = 30.0
FLAT = 0.15  # Less handedness than this says nothing about a centre's sign.
_PYRAMIDAL_ELEMENTS = ("P", "As", "S", "Se", "Te")


@dataclass(frozen=True)
class Candidates:
    """What the chemistry says should be held, before any structure is looked at.

    Centres have sign 0. A torsion's value is one of its two wells, and the other lies opposite.
    """

    centres: tuple[HeldCentre, ...]
    torsions: tuple[HeldTorsion, ...]
    classes: dict[int, int]


def find_candidates(chemistry: Chemistry, masses: np.ndarray) -> Candidates:
    graph = chemistry.graph
    colours: dict[int, Hashable] = {
        atom: kind if kind.symbol else round(masses[atom], 3) for atom, kind in chemistry.kinds.items()
    }
    classes = symmetry_classes(graph, colours)
    centres = [(atom, neighbours) for atom in graph.neighbours if (neighbours := _handed_neighbours(chemistry, atom))]
    doubles = _double_bonds(chemistry)
    features: list[list[Pivot]] = [[(atom, tuple(graph.neighbours[atom]))] for atom, _ in centres]
    features += [list(axis_pivots(chemistry, torsion.atoms[1:3])) for torsion in doubles]
    stereogenic = iter(find_stereogenic(graph, classes, features))
    held_centres = tuple(HeldCentre(atom, neighbours, 0, next(stereogenic)) for atom, neighbours in centres)
    torsions = [replace(torsion, stereogenic=next(stereogenic)) for torsion in doubles]
    torsions += [
        HeldTorsion(oriented(bond.atoms), math.pi, "peptide bond")
        for bond in find_peptide_bonds(chemistry)
        if not bond.is_prolyl
    ]
    return Candidates(held_centres, tuple(torsions), classes)


def oriented(atoms: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    """The same dihedral, read so that its middle atoms ascend."""
    return atoms if atoms[1] < atoms[2] else atoms[::-1]


def axis_pivots(chemistry: Chemistry, axis: Pair) -> tuple[Pivot, Pivot]:
    """Each end of a bond, or of a line of atoms, with its substituents."""
    first, second = (
        (
            end,
            tuple(n for n in chemistry.graph.neighbours[end] if n != other and chemistry.axis_end(end, n)[0] != other),
        )
        for end, other in (axis, axis[::-1])
    )
    return first, second


def torsion_about(chemistry: Chemistry, axis: Pair) -> tuple[int, int, int, int] | None:
    """The dihedral through the largest substituent at each end, or None if an end has none."""
    (j, near), (k, far) = axis_pivots(chemistry, axis)
    if not near or not far:
        return None

    def size(atom: int) -> tuple[bool, int]:
        return chemistry.symbol(atom) != "H", len(chemistry.heavy_neighbours(atom))

    return oriented((max(near, key=size), j, k, max(far, key=size)))


def read_centre(centre: HeldCentre, positions: np.ndarray) -> HeldCentre:
    """The centre with the sign that it has in `positions`, which is 0 if it is flat there."""
    volume = float(geometry.handedness(positions, centre.centre, centre.neighbours))
    return replace(centre, sign=0 if abs(volume) < FLAT else 1 if volume > 0 else -1)


def read_torsion(torsion: HeldTorsion, positions: np.ndarray) -> HeldTorsion:
    """The torsion in the nearer of its two wells."""
    if math.cos(geometry.dihedral(positions, torsion.atoms) - torsion.value) >= 0:
        return torsion
    return replace(torsion, value=torsion.value - math.pi if torsion.value > 0 else torsion.value + math.pi)


def has_high_barrier(torsion: HeldTorsion, chemistry: Chemistry, potential: Potential, positions: np.ndarray) -> bool:
    """Whether a rigid quarter turn out of the better well costs more than HIGH_BARRIER, in either direction."""
    first, j, k, last = torsion.atoms
    x = positions.copy()

    def turn(atoms: list[int], radians: float) -> None:
        x[atoms] = (x[atoms] - x[k]) @ geometry.rotation(x[k] - x[j], radians) + x[k]

    # Both ends are flattened first, so that the answer does not depend on how distorted this structure is.
    for (_, substituents), reference in zip(axis_pivots(chemistry, (j, k)), (first, last), strict=True):
        for atom in set(substituents) - {reference}:
            turn([atom], math.pi - float(geometry.dihedral(x, (reference, j, k, atom))))
    near, far = chemistry.graph.distances(j), chemistry.graph.distances(k)
    moving = [atom for atom in far if far[atom] < near[atom]]
    turn(moving, torsion.value - float(geometry.dihedral(x, torsion.atoms)))
    energies = []
    for _ in range(4):
        energies.append(potential.torsional_energy(x))
        turn(moving, math.pi / 2)
    return min(energies[1::2]) - min(energies[::2]) > HIGH_BARRIER


def _handed_neighbours(chemistry: Chemistry, atom: int) -> tuple[int, ...]:
    """The neighbours that define the atom's handedness, or none if it is flat or free to invert."""
    graph, symbol = chemistry.graph, chemistry.symbol(atom)
    neighbours = tuple(graph.neighbours[atom])
    if len(neighbours) == 3:
        if symbol == "N":
            held = chemistry.coordination(atom) == 4 or atom in graph.bridgeheads or graph.ring_size(atom) == 3
        elif symbol in _PYRAMIDAL_ELEMENTS:
            held = sum(chemistry.angles_at(atom)) < math.radians(350)
        else:
            held = chemistry.is_united_methine(atom)
        return neighbours if held else ()
    if len(neighbours) < 3:
        return ()
    if chemistry.is_free_joint(atom):
        return ()
    if len(neighbours) == 4 and (symbol in ("C", "N") or max(chemistry.angles_at(atom)) < STRAIGHT_ANGLE):
        return neighbours
    # Octahedra and the like: three bonds that span space tell the labelled arrangement from its mirror image.
    for triple in combinations(neighbours, 3):
        a, b, c = (math.cos(chemistry.angle(i, atom, k)) for i, k in combinations(triple, 2))
        if 1 + 2 * a * b * c - a * a - b * b - c * c > 0.4:
            return triple
    return ()


def _double_bonds(chemistry: Chemistry) -> list[HeldTorsion]:
    """Double bonds with a substituent at each end, and cumulenes as one torsion from end to end."""
    torsions = []
    for start, towards in [ends for bond in chemistry.double_bonds for ends in (bond, bond[::-1])]:
        end, last = chemistry.axis_end(start, towards)
        if chemistry.is_linear(start) or end <= start or (atoms := torsion_about(chemistry, (start, end))) is None:
            continue
        kind: TorsionKind = "double bond" if last == start else "allene"
        if kind == "double bond" or (chemistry.is_trigonal_carbon(start) and chemistry.is_trigonal_carbon(end)):
            is_planar = chemistry.graph.distances(start)[end] % 2 == 1
            torsions.append(HeldTorsion(atoms, math.pi if is_planar else math.pi / 2, kind))
    return torsions
