"""The molecule as a chemist would draw it: elements, ideal geometry and double bonds."""

import math
from functools import cached_property
from itertools import combinations, product

import numpy as np

from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.elements import COVALENT_RADII, AtomKind
from openmmfalcon.molecule.graph import BondGraph, Pair, pair
from openmmfalcon.molecule.terms import BondedTerms

LARGEST_RIGID_RING = 7  # A double bond in a larger ring can be trans.
STRAIGHT_ANGLE = math.radians(155)  # Three atoms at a wider angle are in a line.
_TETRAHEDRAL = math.acos(-1 / 3)
_LONGEST_DOUBLE_BOND = 0.146
_DEFAULT_RADIUS = 0.1


class Chemistry:
    """A bond graph with elements and geometry.

    Lengths and angles are the force field's, so that no conformer changes what is perceived. Where it has none they
    are measured from `positions`, or failing that guessed from the elements.
    """

    def __init__(
        self, graph: BondGraph, kinds: dict[int, AtomKind], terms: BondedTerms, positions: np.ndarray | None
    ) -> None:
        self.graph = graph
        self.kinds = kinds
        self.terms = terms
        self._positions = positions

    def symbol(self, atom: int) -> str | None:
        return self.kinds[atom].symbol

    def coordination(self, atom: int) -> int:
        """The number of neighbours, counting the hydrogens inside a united atom."""
        return len(self.graph.neighbours[atom]) + self.kinds[atom].implicit_hydrogens

    def bonded(self, atom: int, symbol: str) -> list[int]:
        """The neighbours of one element."""
        return [other for other in self.graph.neighbours[atom] if self.symbol(other) == symbol]

    def twin_ends(self, atom: int) -> tuple[int, int] | None:
        """Two neighbours of one kind that have no other bond, such as a methylene's hydrogens."""
        ends = [other for other in self.graph.neighbours[atom] if len(self.graph.neighbours[other]) == 1]
        return next(((a, b) for a, b in combinations(ends, 2) if self.kinds[a] == self.kinds[b]), None)

    def heavy_neighbours(self, atom: int) -> list[int]:
        return [other for other in self.graph.neighbours[atom] if self.symbol(other) != "H"]

    def single_bond_length(self, i: int, j: int) -> float:
        return sum(COVALENT_RADII.get(self.symbol(atom) or "", _DEFAULT_RADIUS) for atom in (i, j))

    def length(self, i: int, j: int) -> float:
        """The ideal length of a bond, in nm."""
        if pair(i, j) in self.terms.springs:
            return self.terms.springs[pair(i, j)].length
        if self._positions is not None:
            return float(np.linalg.norm(self._positions[i] - self._positions[j]))
        return self.single_bond_length(i, j) - 0.007 * (bool(self._pi_capacity(i)) + bool(self._pi_capacity(j)))

    def angle(self, i: int, centre: int, k: int) -> float:
        """The ideal angle between two bonds, in radians."""
        key = (min(i, k), centre, max(i, k))
        if key in self.terms.angles:
            return self.terms.angles[key]
        if self._positions is not None:
            return float(geometry.angle(self._positions, *key))
        by_coordination = {("C", 2): math.pi, ("C", 3): 2 * math.pi / 3, ("N", 2): 2 * math.pi / 3}
        return by_coordination.get((self.symbol(centre) or "", self.coordination(centre)), _TETRAHEDRAL)

    def angles_at(self, centre: int) -> list[float]:
        return [self.angle(i, centre, k) for i, k in combinations(self.graph.neighbours[centre], 2)]

    def is_linear(self, atom: int) -> bool:
        return len(self.graph.neighbours[atom]) == 2 and self.angles_at(atom)[0] > STRAIGHT_ANGLE

    def is_free_joint(self, atom: int) -> bool:
        """Whether nothing sets the angles at this bead, so that it has no shape to keep."""
        neighbours, terms = self.graph.neighbours[atom], self.terms
        return not (
            terms.runs_code
            or any(pair(atom, other) in terms.arms for other in neighbours)
            or any(ends in terms.springs for ends in combinations(neighbours, 2))
        )

    def is_united_methine(self, atom: int) -> bool:
        """Whether this is a tetrahedral CH whose hydrogen is not a particle."""
        neighbours = self.graph.neighbours[atom]
        if self.symbol(atom) != "C" or len(neighbours) != 3:
            return False
        if self.kinds[atom].implicit_hydrogens:
            return True
        has_improper = frozenset([atom, *neighbours]) in self.terms.torsions
        return has_improper and all(1.75 < angle < 2.0 for angle in self.angles_at(atom))

    def is_trigonal_carbon(self, atom: int) -> bool:
        return self.symbol(atom) == "C" and self.coordination(atom) == 3 and not self.is_united_methine(atom)

    def is_carbonyl(self, atom: int) -> bool:
        return self.is_trigonal_carbon(atom) and any(self.coordination(o) == 1 for o in self.bonded(atom, "O"))

    def axis_end(self, start: int, towards: int) -> tuple[int, int]:
        """Follow a bond through any linear atoms. Returns the atom where the line ends, and the one before it."""
        for _ in self.graph.neighbours:
            if not self.is_linear(towards):
                break
            start, towards = towards, self.graph.others(towards, start)[0]
        return towards, start

    @cached_property
    def double_bonds(self) -> list[Pair]:
        """The localised C=C, C=N and N=N bonds outside rigid rings.

        They come from the best Kekulé structure. Lengths alone will not do, because some force fields give the
        single bond of a diene or a biaryl the length of its neighbours.
        """
        conjugated = [(i, j) for i, j in self.graph.bonds if self._pi_capacity(i) and self._pi_capacity(j)]
        candidates = [
            (i, j)
            for i, j in conjugated
            if {self.symbol(i), self.symbol(j)} <= {"C", "N"}
            and not 0 < self.graph.ring_size(i, j) <= LARGEST_RIGID_RING
            and self.length(i, j) < _LONGEST_DOUBLE_BOND
            and not (self._is_delocalised(i, j) or self._is_delocalised(j, i))
        ]
        if not candidates:
            return []
        import networkx as nx

        orbitals = nx.Graph()
        for i, j in conjugated:
            shortening = min(max(self.single_bond_length(i, j) - self.length(i, j), 0), 0.02) / 0.025
            weight = self._pi_demand(i) + self._pi_demand(j) + shortening + 0.1 * bool(self.graph.ring_size(i, j))
            for m, n in product(range(self._pi_capacity(i)), range(self._pi_capacity(j))):
                orbitals.add_edge((i, m), (j, n), weight=round(1000 * weight))
        orders = [pair(first[0], second[0]) for first, second in nx.max_weight_matching(orbitals)]
        return [bond for bond in candidates if orders.count(bond) == 1]

    def _pi_capacity(self, atom: int) -> int:
        """How many π bonds the atom can take part in."""
        symbol, coordination = self.symbol(atom), self.coordination(atom)
        if symbol in ("C", "N") and (coordination == 1 or (coordination == 2 and self.is_linear(atom))):
            return 2
        if symbol == "N":
            return int(coordination < 4)
        return int(self.is_trigonal_carbon(atom) or (symbol in ("O", "S") and coordination == 1))

    def _pi_demand(self, atom: int) -> int:
        """What a π bond at this atom is worth: a carbon must have one, and an amine takes one only as a cation."""
        if self.symbol(atom) == "N":
            return -3 if self.coordination(atom) == 3 else 4
        return 10 if self.symbol(atom) == "C" else 5

    def _is_delocalised(self, nitrogen: int, other: int) -> bool:
        """Whether the π bond of a three-bonded N is shared, as in an amide or amidinium, or it has none."""
        if self.symbol(nitrogen) != "N" or self.coordination(nitrogen) != 3:
            return False
        if self.symbol(other) == "N":
            return self.coordination(other) == 3
        return self.coordination(other) != 3 or any(
            self.symbol(atom) in ("N", "O", "S") for atom in self.graph.others(other, nitrogen)
        )
