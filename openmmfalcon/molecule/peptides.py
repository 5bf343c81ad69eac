"""Amino acids and peptide bonds, recognised from the bond graph alone."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from openmmfalcon.molecule.chemistry import Chemistry

# The heavy atoms of each side chain by distance from Cα, with trigonal carbons in lower case.
_SIDE_CHAINS = {
    "": "GLY", "C": "ALA", "C CC": "VAL", "C C CC": "LEU", "C CC C": "ILE", "C O": "SER", "C CO": "THR", "C S": "CYS",
    "C C S C": "MET", "C C C ring": "PRO", "C c cc cc c": "PHE", "C c cc cc c O": "TYR", "C c cc Ncc cc c": "TRP",
    "C c Nc Nc": "HIS", "C c OO": "ASP", "C c NO": "ASN", "C C c OO": "GLU", "C C c NO": "GLN", "C C C C N": "LYS",
    "C C C N c NN": "ARG",
}  # fmt: skip


class Residue(NamedTuple):
    """The backbone of an α-amino acid."""

    nitrogen: int
    alpha: int
    carbonyl: int


class PeptideBond(NamedTuple):
    """The atoms of ω, and whether it precedes proline or another residue whose N and Cα share a ring."""

    atoms: tuple[int, int, int, int]
    is_prolyl: bool


def find_residues(chemistry: Chemistry) -> list[Residue]:
    """Every N–C–C(=O) with a saturated carbon in the middle."""
    return [
        Residue(nitrogen, alpha, carbonyl)
        for alpha in chemistry.graph.neighbours
        if chemistry.symbol(alpha) == "C" and (chemistry.coordination(alpha) == 4 or chemistry.is_united_methine(alpha))
        for nitrogen in chemistry.bonded(alpha, "N")
        for carbonyl in chemistry.bonded(alpha, "C")
        if chemistry.is_carbonyl(carbonyl)
    ]


def find_peptide_bonds(chemistry: Chemistry) -> list[PeptideBond]:
    """The amides outside rings that join two residues, or a residue and an acetyl or N-methyl cap."""
    residues = find_residues(chemistry)
    before = {residue.carbonyl: residue.alpha for residue in residues}
    after = {residue.nitrogen: residue.alpha for residue in reversed(residues)}

    def methyl(atom: int) -> int | None:
        return next((c for c in chemistry.bonded(atom, "C") if len(chemistry.heavy_neighbours(c)) == 1), None)

    bonds = []
    for carbon in filter(chemistry.is_carbonyl, chemistry.graph.neighbours):
        for nitrogen in chemistry.bonded(carbon, "N"):
            if (carbon not in before and nitrogen not in after) or chemistry.graph.ring_size(carbon, nitrogen):
                continue
            cap = methyl(nitrogen) if len(chemistry.heavy_neighbours(nitrogen)) == 2 else None
            first, last = before.get(carbon, methyl(carbon)), after.get(nitrogen, cap)
            if first is not None and last is not None:
                is_prolyl = bool(chemistry.graph.ring_size(nitrogen, last))
                bonds.append(PeptideBond((first, carbon, nitrogen, last), is_prolyl))
    return bonds


def natural_centres(chemistry: Chemistry, name: Callable[[int], Any]) -> dict[int, tuple[int, int, int]]:
    """For the centres of standard amino acids, three neighbours whose bonds are right-handed in the natural form.

    Prochiral pairs (HB2 and HB3, valine's and leucine's methyls) follow IUPAC when taken in the order of `name`.
    """
    return {
        centre: neighbours
        for residue in find_residues(chemistry)
        for centre, neighbours in _residue_centres(chemistry, residue, name)
    }


def _residue_centres(
    chemistry: Chemistry, residue: Residue, name: Callable[[int], Any]
) -> Iterator[tuple[int, tuple[int, int, int]]]:
    nitrogen, alpha, carbonyl = residue
    depth = chemistry.graph.distances(alpha, avoiding=(nitrogen, carbonyl))
    cysteine_sulfurs = [atom for atom in depth if depth[atom] == 2 and chemistry.symbol(atom) == "S"]
    partners = [partner for sulfur in cysteine_sulfurs for partner in chemistry.bonded(sulfur, "S")]
    depth = chemistry.graph.distances(alpha, avoiding=(nitrogen, carbonyl, *partners))
    heavy = [atom for atom in depth if atom != alpha and chemistry.symbol(atom) != "H"]
    letters = [
        "".join(sorted("c" if chemistry.is_trigonal_carbon(atom) else chemistry.symbol(atom) or "?" for atom in shell))
        for _, shell in groupby(heavy, key=depth.__getitem__)
    ]
    amino_acid = _SIDE_CHAINS.get(" ".join(letters + ["ring"] * bool(chemistry.graph.ring_size(nitrogen, alpha))))
    if amino_acid is None:
        return
    if heavy:
        yield alpha, (nitrogen, carbonyl, heavy[0])
    for atom in heavy or [alpha]:
        inner, *outer = sorted(chemistry.heavy_neighbours(atom), key=lambda other: depth.get(other, len(depth)))
        if atom == alpha:
            inner, outer = nitrogen, [carbonyl]
        hydrogens = sorted(chemistry.bonded(atom, "H"), key=name)
        if len(outer) == 1 and len(hydrogens) == 2 and chemistry.coordination(atom) == 4:
            yield atom, (inner, outer[0], hydrogens[1])
        elif len(outer) == 2 and amino_acid in ("VAL", "LEU"):
            first, second = sorted(outer, key=name)
            yield atom, (inner, second, first)
        elif len(outer) == 2 and amino_acid in ("ILE", "THR"):
            methyl = next(c for c in chemistry.bonded(atom, "C") if len(chemistry.heavy_neighbours(c)) == 1)
            yield atom, (inner, next(other for other in outer if other != methyl), methyl)
