"""Tell the bonds from the other two-body terms: Urey-Bradley terms, 1-4 pairs, restraints and angle constraints."""

import math
from collections.abc import Sequence

from openmmfalcon.molecule.graph import BondGraph, Pair, pair
from openmmfalcon.molecule.terms import BondedTerms, Spring

SHORTEST_BOND = 0.03
LONGEST_COVALENT_BOND = 0.26
SOFTEST_COVALENT_BOND = 5e4  # kJ/mol/nm²
# The widest angle of a three-membered ring is about 70°, and the narrowest of a four-membered one about 80°.
_WIDEST_TRIANGLE_ANGLE = math.radians(78)


def find_bonds(atoms: Sequence[int], terms: BondedTerms, declared: set[Pair]) -> BondGraph:
    """The bonds among the real `atoms`. Those `declared` by a topology count where the System has too few.

    A spring that joins two fragments is a bond, unless it is a bare tether between covalent molecules. One that
    closes a ring needs more: the topology lists it, an angle term rests on it, or (in a model with no angle terms) it
    is like the other bonds.
    """
    real = set(atoms)
    springs = _without_angle_spans(
        {ends: spring for ends, spring in terms.springs.items() if real >= set(ends) and spring.length >= SHORTEST_BOND}
    )
    supported = {ends for ends in springs if ends in declared or ends in terms.arms}
    covalent = {ends for ends, spring in springs.items() if _is_covalent(spring)}
    bonds = set(supported)
    if len(BondGraph(atoms, supported | covalent).components) > 1:
        bonds |= {ends for ends in declared if real >= set(ends)}

    fragment = {atom: frozenset(part) for part in BondGraph(atoms, bonds).components for atom in part}
    in_covalent_bond = {atom for ends in covalent | (bonds - springs.keys()) for atom in ends}
    for ends in sorted(springs.keys() - bonds, key=lambda ends: (ends not in covalent, -springs[ends].stiffness, ends)):
        first, second = fragment[ends[0]], fragment[ends[1]]
        if first != second:
            if ends in covalent or not (first & in_covalent_bond and second & in_covalent_bond):
                bonds.add(ends)
                fragment.update(dict.fromkeys(first | second, first | second))
        elif not terms.arms and any(_alike(springs[ends], springs[bond]) for bond in bonds & springs.keys()):
            bonds.add(ends)
    return BondGraph(atoms, bonds)


def _is_covalent(spring: Spring) -> bool:
    return spring.length <= LONGEST_COVALENT_BOND and spring.stiffness >= SOFTEST_COVALENT_BOND


def _alike(spring: Spring, bond: Spring) -> bool:
    return 0.8 < spring.length / bond.length < 1.25 and spring.stiffness >= bond.stiffness / 2


def _without_angle_spans(springs: dict[Pair, Spring]) -> dict[Pair, Spring]:
    """Drop each spring that lies opposite a wide angle in a triangle of springs."""
    neighbours = BondGraph({atom for ends in springs for atom in ends}, springs).neighbours

    def spans_angle(i: int, k: int) -> bool:
        for apex in set(neighbours[i]) & set(neighbours[k]):
            a, b, c = springs[pair(i, apex)].length, springs[pair(apex, k)].length, springs[i, k].length
            if c > max(a, b) and a * a + b * b - c * c < 2 * a * b * math.cos(_WIDEST_TRIANGLE_ANGLE):
                return True
        return False

    return {ends: spring for ends, spring in springs.items() if not spans_angle(*ends)}
