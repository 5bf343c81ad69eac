"""What can tell one conformer from another: torsions, ring puckers and inverting centres."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from openmmfalcon.analysis.structure import Structure, dihedrals, gather
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.graph import BondGraph, pair
from openmmfalcon.molecule.peptides import find_peptide_bonds
from openmmfalcon.molecule.stereo import axis_pivots

# Radians for a puckering amplitude of one bond length. A chair is then at 100°, and the largest pucker within a turn.
_PUCKER_SCALE = 1.5 * math.pi
_FLAT_TORSION = math.radians(12)
# From the equator of Cremer and Pople's sphere.
_SIX_RING_SHAPES, _SIX_RING_LATITUDES = np.array(["twist-boat", "half-chair", "chair"]), np.radians([22, 65])
_AXIAL = math.cos(math.radians(45))


@dataclass(frozen=True)
class Torsion:
    """A dihedral. `pivots` are the two ends of its axis, or the one atom whose handedness it measures."""

    name: str
    atoms: tuple[int, ...]
    pivots: frozenset[int]

    def coordinates(self, positions: np.ndarray, rows: np.ndarray, atoms: tuple[int, ...], hand: int) -> np.ndarray:
        """(1, rows): exp(iθ), measured on `atoms` in place of its own, and in the mirror image if `hand` is −1."""
        angles = hand * dihedrals(positions, rows, atoms)
        return (np.cos(angles) + 1j * np.sin(angles))[None]

    def describe(self, peaks: np.ndarray, frames: np.ndarray) -> list[float]:
        """The angle in degrees at each state's peak, from their (S, 1) coordinates."""
        return np.degrees(np.angle(peaks[:, 0])).tolist()


@dataclass(frozen=True)
class Pucker:
    """A ring, with its atoms in order, and the (name, ring atom, atom) of each substituent that can be axial."""

    name: str
    atoms: tuple[int, ...]
    pivots: frozenset[int]
    substituents: tuple[tuple[str, int, int], ...]

    def coordinates(self, positions: np.ndarray, rows: np.ndarray, atoms: tuple[int, ...], hand: int) -> np.ndarray:
        """(C, rows), from Cremer and Pople's modes qₘ.

        Amplitudes come first, turned into phases, since a mode's own phase means something only where it is large:
        the signed one of an even ring, which tells chairs from boats, and in rings above six those of the others.
        """
        size = len(atoms)
        chunks = gather(positions, rows, atoms)
        modes = hand * _PUCKER_SCALE * np.concatenate([_pucker_modes(chunk)[0] for chunk in chunks], axis=1)
        turning = list(modes[: (size - 3) // 2])
        amplitudes = [modes[-1].real] * (size % 2 == 0) + [abs(mode) for mode in turning if size > 6]
        return np.array([np.exp(1j * amplitude) for amplitude in amplitudes] + turning, dtype=np.complex64)

    def describe(self, peaks: np.ndarray, frames: np.ndarray) -> list[str]:
        """The ring's shape in each state's typical frame, with the signs of its torsions from its first bond on."""
        rings, size = frames[:, self.atoms], len(self.atoms)
        torsions = geometry.dihedral(rings[:, (np.arange(size)[:, None] + np.arange(-1, 3)) % size], range(4))
        signs = map("".join, np.array(list("-0+"))[np.digitize(torsions, [-_FLAT_TORSION, _FLAT_TORSION])])
        if size != 6:
            return [f"pucker {each}" for each in signs]
        modes, normals = _pucker_modes(rings)
        shapes = _SIX_RING_SHAPES[np.digitize(np.arctan2(abs(modes[1]), abs(modes[0])), _SIX_RING_LATITUDES)]
        texts = [f"{shape} {each}" for shape, each in zip(shapes, signs, strict=True)]
        for name, root, atom in self.substituents:
            uprightness = abs((geometry.unit_vectors(frames[:, atom] - frames[:, root]) * normals).sum(1))
            for n in np.flatnonzero(shapes == "chair"):
                texts[n] += f", {name} {'ax' if uprightness[n] > _AXIAL else 'eq'}"
        return texts


Motion = Torsion | Pucker


def _pucker_modes(rings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For (B, N, 3) rings: the complex modes m = 2 … N/2 in mean bond lengths, (M, B), and the normals, (B, 3)."""
    size = rings.shape[1]
    waves = np.exp(-1j * math.tau / size * np.outer(np.arange(1, size // 2 + 1), np.arange(size)))
    # Every wave sums to zero, so the rings need no centring.
    plane = np.tensordot(rings, np.array([waves[0].real, waves[0].imag], dtype=rings.dtype), (1, 1))
    normals = geometry.unit_vectors(np.cross(plane[..., 0], plane[..., 1]))
    heights = np.einsum("bnx,bx->nb", rings, normals)
    bonds = rings - np.roll(rings, 1, axis=1)
    length = np.sqrt(np.einsum("bnx,bnx->b", bonds, bonds) / size)
    norms = [math.sqrt((1 if 2 * m == size else 2) / size) for m in range(2, size // 2 + 1)]
    return (waves[1:].T * norms).T @ heights / length, normals


def skeleton(chemistry: Chemistry) -> tuple[BondGraph, dict[int, Hashable]]:
    """The graph without the ends that no conformer depends on, and a colour for each atom that records them.

    These are pairs such as a methylene's hydrogens, and threefold rotors such as methyl, CF₃ and tert-butyl.
    """
    colours: dict[int, Hashable] = dict(chemistry.kinds)
    neighbours = chemistry.graph.neighbours
    pruned = True
    while pruned:
        pruned = False
        for atom in list(colours):
            ends: dict[Hashable, list[int]] = {}
            for other in neighbours[atom] if atom in colours else ():
                if other in colours and sum(n in colours for n in neighbours[other]) == 1:
                    ends.setdefault(colours[other], []).append(other)
            for colour, alike in sorted(ends.items(), key=repr):
                are_twins = len(alike) == 2 and len(neighbours[atom]) == 4 and len(neighbours[alike[0]]) == 1
                if are_twins or len(alike) >= 3:
                    colours = {other: kept for other, kept in colours.items() if other not in alike}
                    colours[atom], pruned = (colours[atom], colour, len(alike)), True
    return BondGraph(colours, [bond for bond in chemistry.graph.bonds if colours.keys() >= set(bond)]), colours


def find_torsions(structure: Structure, graph: BondGraph, classes: dict[int, int]) -> list[Torsion]:
    """One for each bond or line of atoms outside the rings that has a substituent in the skeleton at each end."""
    chemistry = structure.chemistry
    conventional = {
        pair(*atoms[1:3]): (f"{name} {angle}", atoms)
        for name, both in structure.backbone().items()
        for angle, atoms in zip(("phi", "psi"), both, strict=True)
    }
    for omega in (bond.atoms for bond in find_peptide_bonds(chemistry)):
        conventional[pair(*omega[1:3])] = (f"omega {_joined(structure, omega)}", omega)

    def priority(atom: int) -> tuple[bool, bool, bool, int, int]:
        symbol, degree = chemistry.symbol(atom), len(graph.neighbours[atom])
        return symbol != "H", degree > 1, symbol != "C", degree, -classes[atom]

    bonds = [bond for bond in graph.bonds if not chemistry.graph.ring_size(*bond)]
    torsions = []
    for axis in sorted({pair(chemistry.axis_end(j, i)[0], chemistry.axis_end(i, j)[0]) for i, j in bonds}):
        near, far = ([atom for atom in ends if atom in classes] for _, ends in axis_pivots(chemistry, axis))
        if near and far:
            atoms = (max(near, key=priority), *axis, max(far, key=priority))
            torsions.append(Torsion(*conventional.get(axis, (_joined(structure, atoms), atoms)), frozenset(axis)))
    return torsions


def find_centres(structure: Structure, graph: BondGraph) -> list[Torsion]:
    """At each branch, a dihedral that is near ±120° for the two hands of a pyramid, and 180° if it is flat."""
    return [
        Torsion(f"inversion {structure.name(atom)}", (bonded[0], atom, bonded[1], bonded[2]), frozenset([atom]))
        for atom, bonded in graph.neighbours.items()
        if len(bonded) >= 3
    ]


def find_puckers(structure: Structure) -> list[Pucker]:
    chemistry, puckers = structure.chemistry, []
    neighbours = chemistry.graph.neighbours
    for ring in (ring for ring in chemistry.graph.rings if len(ring) > 3):
        atoms = [min(ring)]
        while len(atoms) < len(ring):
            atoms.append(min(ring.intersection(neighbours[atoms[-1]]).difference(atoms)))
        substituents = tuple(
            (structure.name(atom), root, atom)
            for root in atoms
            for atom in neighbours[root]
            if atom not in ring and (chemistry.symbol(atom) != "H" or len(neighbours[root]) == 3)
        )
        puckers.append(Pucker(f"ring {_joined(structure, tuple(atoms))}", tuple(atoms), ring, substituents))
    return puckers


def _joined(structure: Structure, atoms: tuple[int, ...]) -> str:
    """Such as "SER2:N-CA-CB-OG": a residue is named only where it changes."""
    parts = [structure.name(atom).rpartition(":") for atom in atoms]
    return "-".join(part[2] if n and part[0] == parts[n - 1][0] else "".join(part) for n, part in enumerate(parts))
