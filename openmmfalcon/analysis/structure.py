"""The molecule's chemistry, read from an ensemble alone: it may have come from a file, with no System."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from openmmfalcon.analysis.selection import weighted_sample
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.elements import COVALENT_RADII, AtomKind
from openmmfalcon.molecule.graph import BondGraph, Pair, pair
from openmmfalcon.molecule.labels import Labels
from openmmfalcon.molecule.options import Dihedral
from openmmfalcon.molecule.peptides import find_residues
from openmmfalcon.molecule.terms import BondedTerms

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble

_FRAMES = 32
# Of the sum of covalent radii. The diagonal of a four-membered ring is about 1.4.
_LONGEST_BOND = 1.2
_PYRAMIDAL = math.radians(345)
# Conformations in one call, so that the temporary arrays stay in the processor's cache.
_CHUNK = 8192


class Structure:
    """An ensemble's bond graph with its mean geometry, and names for its atoms."""

    def __init__(self, ensemble: "Ensemble") -> None:
        self._atoms = list(ensemble.topology.atoms())
        frames = ensemble._draws.positions[weighted_sample(ensemble, _FRAMES)[0]].astype(np.float64)
        symbols = tuple(
            atom.element and ("H" if atom.element.atomic_number == 1 else atom.element.symbol) for atom in self._atoms
        )
        # A topology may lack bonds, as that of a PDB file without CONECT records does.
        bonds = {pair(a.index, b.index) for a, b in ensemble.topology.bonds()} | _covalent_bonds(frames, symbols)
        # A virtual site has no bond, so it drops out here.
        graph = BondGraph(sorted({atom for bond in bonds for atom in bond}), bonds)
        if len(graph.components) != 1:
            raise FalconError(
                "The topology's bonds do not join the atoms into one molecule. Sample with a topology that has them "
                "all, or with none, so that they are taken from the System."
            )
        angles = {
            (i, centre, k): float(geometry.angle(frames, i, centre, k).mean())
            for centre, bonded in graph.neighbours.items()
            for i, k in combinations(sorted(bonded), 2)
        }
        kinds = {atom: AtomKind(symbols[atom]) for atom in graph.neighbours}
        self.chemistry = Chemistry(graph, kinds, BondedTerms({}, angles, frozenset(), frozenset(), False), frames[0])
        for atom, bonded in graph.neighbours.items():
            if symbols[atom] == "C" and len(bonded) == 3 and sum(self.chemistry.angles_at(atom)) < _PYRAMIDAL:
                kinds[atom] = AtomKind("C", implicit_hydrogens=1)
        self.labels = Labels(symbols, ensemble.topology)
        self._has_residues = ensemble.topology.getNumResidues() > 1

    def name(self, atom: int) -> str:
        """Such as "ALA2:CA", or "C8" in a molecule of one residue."""
        return self.labels(atom) if self._has_residues else self.labels(atom).removeprefix(f"{self._residue(atom)}:")

    def backbone(self) -> dict[str, tuple[Dihedral, Dihedral]]:
        """The atoms of φ and ψ for each residue that has both. Without residue names, its Cα names a residue."""
        chemistry, found = self.chemistry, {}
        for nitrogen, alpha, carbonyl in find_residues(chemistry):
            before = [atom for atom in chemistry.bonded(nitrogen, "C") if chemistry.is_carbonyl(atom)]
            after = chemistry.bonded(carbonyl, "N")
            if before and after:
                name = self._residue(alpha) if self._has_residues else self.name(alpha)
                found[f"{name}[{alpha}]" if name in found else name] = (
                    (before[0], nitrogen, alpha, carbonyl),
                    (nitrogen, alpha, carbonyl, after[0]),
                )
        return found

    def _residue(self, atom: int) -> str:
        residue = self._atoms[atom].residue
        return f"{residue.name}{residue.id}"


def gather(positions: np.ndarray, rows: np.ndarray, atoms: tuple[int, ...]) -> Iterator[np.ndarray]:
    """`positions[rows][:, atoms]`, in chunks."""
    # Taking from one long list of points is several times as fast as indexing two axes.
    points, offsets = positions.reshape(-1, 3), np.array(atoms)[:, None]
    for start in range(0, len(rows), _CHUNK):
        yield points.take(rows[start : start + _CHUNK] * positions.shape[1] + offsets, axis=0).swapaxes(0, 1)


def dihedrals(positions: np.ndarray, rows: np.ndarray, atoms: tuple[int, ...]) -> np.ndarray:
    """One dihedral, in radians, in each of these rows."""
    return np.concatenate([geometry.dihedral(chunk, range(4)) for chunk in gather(positions, rows, atoms)])


def _covalent_bonds(frames: np.ndarray, symbols: tuple[str | None, ...]) -> set[Pair]:
    radii = np.array([COVALENT_RADII.get(symbol or "", math.nan) for symbol in symbols])
    distances = np.linalg.norm(frames[:, :, None] - frames[:, None], axis=-1).mean(0)
    return {(i, j) for i, j in np.argwhere(distances < _LONGEST_BOND * (radii[:, None] + radii)).tolist() if i < j}
