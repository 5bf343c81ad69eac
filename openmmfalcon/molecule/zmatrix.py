"""Chooses internal coordinates from the bond graph and the start structure, with no residue templates.

Atoms are placed outwards from the middle of the graph. A ring system is built as *ears*: shortest paths of new atoms
between placed ones, grown from both ends and closed in the middle, so that every bond length stays a coordinate.
"""

import itertools
import math
from collections import deque
from dataclasses import replace

import networkx as nx

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.chemistry import STRAIGHT_ANGLE
from openmmfalcon.molecule.coordinates import ANGLE, DIHEDRAL, LENGTH, X_POINT, Y_POINT, Coordinate, Kind, Row, ZMatrix
from openmmfalcon.molecule.molecule import Molecule

# Sines of the dihedrals past which a centre counts as pyramidal, and a ring as puckered.
_PYRAMIDAL = 0.25
_PUCKERED = 0.12
# A held torsion with this many atoms on both sides swings them into contact, which makes it far from Gaussian.
_LONG_LEVER = 10


def build_zmatrix(molecule: Molecule) -> ZMatrix:
    """Coordinates for `molecule`. The soft ones are dihedrals that can have more than one well."""
    builder = _Builder(molecule)
    rows = tuple(builder.rows)
    # End groups such as methyls come last: they depend on the skeleton far more than it does on them.
    soft = sorted(builder.soft, key=lambda row: builder.graph.degree[rows[row].atom] == 1)
    zmatrix = ZMatrix(builder.root, rows, tuple(Coordinate(row, DIHEDRAL) for row in soft), ())
    free = [Coordinate(index, column) for index, row in enumerate(rows) for column in _free_columns(row)]
    implied = molecule.constraints.keys() - set(map(zmatrix.bond, free))
    if implied:
        names = "–".join(map(molecule.label, min(implied)))
        raise FalconError(f"The bond {names} closes a cage and cannot be constrained. Use HBonds or no constraints.")
    stiff = [each for each in free if each not in zmatrix.soft and zmatrix.bond(each) not in molecule.constraints]
    if not stiff:
        raise FalconError("The molecule is rigid, so there is nothing to sample. Remove its constraints.")
    return replace(zmatrix, stiff=tuple(stiff))


def _free_columns(row: Row) -> tuple[int, ...]:
    if row.kind is Kind.AXIS:
        return (LENGTH,)
    if row.head == X_POINT and row.kind is not Kind.LINEAR:
        return (LENGTH, ANGLE)
    return (LENGTH, ANGLE, DIHEDRAL)


class _Builder:
    def __init__(self, molecule: Molecule) -> None:
        self.positions = molecule.positions
        self.graph = nx.Graph(molecule.bonds)
        self.rings = nx.restricted_view(self.graph, [], list(nx.bridges(self.graph)))
        # A torsion that the user holds may have more than one well within its half turn, so it stays soft.
        self.held_bonds = {frozenset(each.atoms[1:3]) for each in molecule.held.torsions if each.kind != "torsion"}
        self.is_free_joint = molecule.chemistry.is_free_joint
        self.held_centres = {centre.centre for centre in molecule.held.centres}
        self.linear = set(filter(self._is_linear, self.graph))
        eccentricity = nx.eccentricity(self.graph)
        self.root = min(
            self.graph, key=lambda atom: (self.graph.degree[atom] < 2, atom in self.linear, eccentricity[atom], atom)
        )
        self.rank = {self.root: 0}
        self.rows: list[Row] = []
        self.soft: list[int] = []
        self.waiting = deque([self.root])
        while self.waiting:
            atom = self.waiting.popleft()
            while ear := self._shortest_ear(atom):
                self._place_ear(ear)
            for child in self._children(atom):
                self._place(child, atom)

    def _placed_neighbours(self, atom: int) -> list[int]:
        return sorted(self.rank.keys() & self.graph[atom], key=self.rank.__getitem__)

    def _children(self, atom: int) -> list[int]:
        """Unplaced neighbours, the largest branch first: it carries the torsion, and the others follow by offsets."""
        unplaced = nx.restricted_view(self.graph, self.rank, [])
        placed = self._placed_neighbours(atom)
        children = sorted(
            self.graph[atom].keys() - self.rank.keys(),
            key=lambda child: (-len(nx.node_connected_component(unplaced, child)), child),
        )
        axis = (placed + children)[0]
        return sorted(children, key=lambda child: self._is_straight(axis, atom, child))

    def _shortest_ear(self, atom: int) -> list[int]:
        """A path of new atoms in the ring system of `atom`, with the placed atoms at its two ends."""
        system = nx.node_connected_component(self.rings, atom)
        ears = []
        for start in sorted(system & self.rank.keys()):
            for first in sorted(self.rings[start].keys() - self.rank.keys()):
                paths = nx.single_source_shortest_path(nx.restricted_view(self.rings, [], [(start, first)]), first)
                ears.append([start, *min((path for end, path in paths.items() if end in self.rank), key=len)])
        return min(ears, key=len, default=[])

    def _place_ear(self, ear: list[int]) -> None:
        ring = ear[:-1] + nx.shortest_path(self.rings.subgraph(self.rank), ear[-1], ear[0])[:-1]
        flexible = self._is_flexible(ring)
        left, right = 0, len(ear) - 1
        while right - left > 2:
            if left <= len(ear) - 1 - right:
                left += 1
                self._place(ear[left], ear[left - 1], ring, flexible)
            else:
                right -= 1
                self._place(ear[right], ear[right + 1], ring, flexible)
        parent, atom, axis = ear[left : right + 1]
        references = (
            (head, tail)
            for tail in (parent, axis)
            for head in self._ring_first(self._placed_neighbours(tail), ring)
            if head not in (parent, axis)
        )
        self._add(Row(atom, parent, axis, *next(references, (X_POINT, parent)), Kind.CLOSURE), flexible)

    def _place(self, atom: int, parent: int, ring: list[int] | None = None, flexible: bool = False) -> None:
        placed = self._ring_first(self._placed_neighbours(parent), ring)
        if not placed:
            self._add(Row(atom, parent, X_POINT, Y_POINT, parent, Kind.AXIS), soft=False)
        elif len(placed) > 1:
            axis, head = min(
                itertools.permutations(placed, 2),
                key=lambda pair: any(self._is_straight(pair[0], parent, other) for other in (atom, pair[1])),
            )
            inverts = parent not in self.held_centres and (
                self.graph.degree[parent] > 3
                or self.is_free_joint(parent)
                or self._twist(atom, parent, axis, head) > _PYRAMIDAL
            )
            self._add(Row(atom, parent, axis, head, parent, Kind.OFFSET), inverts)
        else:
            axis = placed[0]
            head, tail = self._reference(parent, axis, ring)
            kind = Kind.LINEAR if parent in self.linear else Kind.TORSION
            turns = flexible or not self.rings.has_edge(parent, axis)
            held = frozenset((parent, tail)) in self.held_bonds and not self._swings_far(parent, axis)
            self._add(Row(atom, parent, axis, head, tail, kind), kind is Kind.TORSION and turns and not held)

    def _reference(self, parent: int, axis: int, ring: list[int] | None) -> tuple[int, int]:
        """The nearest placed bond beyond `parent` → `axis` that is not in line with it."""
        beyond = [atom for atom in self._ring_first(self._placed_neighbours(axis), ring) if atom != parent]
        if not beyond:
            return X_POINT, self.root
        head = min(beyond, key=lambda atom: self._is_straight(parent, axis, atom))
        return self._reference(axis, head, ring) if axis in self.linear else (head, axis)

    def _add(self, row: Row, soft: bool) -> None:
        if soft and DIHEDRAL in _free_columns(row):
            self.soft.append(len(self.rows))
        self.rows.append(row)
        self.rank[row.atom] = len(self.rank)
        self.waiting.append(row.atom)

    @staticmethod
    def _ring_first(atoms: list[int], ring: list[int] | None) -> list[int]:
        return sorted(atoms, key=lambda atom: atom not in (ring or ()))

    def _swings_far(self, a: int, b: int) -> bool:
        sides = nx.connected_components(nx.restricted_view(self.graph, [], [(a, b)]))
        return min(map(len, sides)) >= _LONG_LEVER

    def _is_linear(self, atom: int) -> bool:
        if self.graph.degree[atom] != 2 or self.rings.degree[atom] or self.is_free_joint(atom):
            return False
        before, after = self.graph[atom]
        return self._is_straight(before, atom, after)

    def _is_flexible(self, ring: list[int]) -> bool:
        if len(ring) == 3:
            # It cannot pucker, but it can twist far against a ring that it shares an atom with.
            return any(self.rings.degree[atom] > 2 for atom in ring)
        around = ring + ring[:3]
        return (
            len(ring) > 6
            or any(self.graph.degree[atom] > 3 for atom in ring)
            or any(self._twist(*around[start : start + 4]) > _PUCKERED for start in range(len(ring)))
        )

    def _is_straight(self, a: int, centre: int, b: int) -> bool:
        return bool(geometry.angle(self.positions, a, centre, b) > STRAIGHT_ANGLE)

    def _twist(self, *atoms: int) -> float:
        """The size of the sine of a dihedral."""
        return abs(math.sin(geometry.dihedral(self.positions, atoms)))
