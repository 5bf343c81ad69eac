"""The torsions that the user holds or frees by name."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.graph import Pair
from openmmfalcon.molecule.held import HeldTorsion
from openmmfalcon.molecule.labels import Labels
from openmmfalcon.molecule.stereo import axis_pivots, oriented, torsion_about

Dihedral = tuple[int, int, int, int]


def named_torsions(option: Any, chemistry: Chemistry, labels: Labels) -> dict[Pair, Dihedral]:
    """The dihedrals in a `hold` or `free` option, by their axes. One torsion need not be wrapped in a list."""
    if option is None:
        return {}
    entries = list(option) if _is_sequence(option) else [option]
    if entries and not any(map(_is_sequence, entries)):
        entries = [entries]
    dihedrals = [_dihedral(entry, chemistry, labels) for entry in entries]
    return {atoms[1:3]: atoms for atoms in dihedrals}


def hold_as_in(positions: np.ndarray, atoms: Dihedral, chemistry: Chemistry) -> HeldTorsion:
    """Hold a dihedral about the ideal value nearest to the one that it has at a minimum.

    Bonds between tetrahedral atoms are staggered. Those between flat or two-bonded atoms are planar, as in an amide,
    or else twisted to one side, as in a biaryl or a disulfide. All others round to a multiple of 60°.
    """
    degrees = math.degrees(geometry.dihedral(positions, atoms))
    coordination = [chemistry.coordination(atom) for atom in atoms[1:3]]
    if max(coordination) <= 3:
        choices = [-90, 90] if 30 < abs(degrees) < 150 else [0, 180]
    else:
        choices = [-60, 60, 180] if min(coordination) == 4 else [-120, -60, 0, 60, 120, 180]
    nearest = max(choices, key=lambda choice: math.cos(math.radians(choice - degrees)))
    return HeldTorsion(atoms, math.radians(nearest))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _dihedral(entry: Any, chemistry: Chemistry, labels: Labels) -> Dihedral:
    atoms = [labels.index(atom) for atom in entry] if _is_sequence(entry) else []
    if len(atoms) not in (2, 4) or len(set(atoms)) != len(atoms):
        raise FalconError(
            f"{entry!r} does not name a torsion. Give four different atoms, or the two of its central bond, "
            "as in [(4, 6, 8, 14)] or [('ALA2:N', 'ALA2:CA')]."
        )
    neighbours = chemistry.graph.neighbours
    for i, j in pairwise(atoms):
        if not any(j in (other, chemistry.axis_end(i, other)[0]) for other in neighbours.get(i, [])):
            raise FalconError(f"{labels.join(atoms)} is not a torsion: {labels(i)} is not bonded to {labels(j)}.")
    j, k = atoms if len(atoms) == 2 else atoms[1:3]
    if k in neighbours[j]:
        j, k = chemistry.axis_end(k, j)[0], chemistry.axis_end(j, k)[0]
    default = torsion_about(chemistry, (j, k))
    if default is None:
        raise FalconError(f"Nothing turns about {labels.join(atoms)}: one end has no substituent. Name an inner bond.")
    (_, near), (_, far) = axis_pivots(chemistry, (j, k))
    return oriented((atoms[0], j, k, atoms[-1])) if atoms[0] in near and atoms[-1] in far else default
