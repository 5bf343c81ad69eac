"""Designs a model for a molecule, from its bond graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import networkx as nx
import numpy as np

from openmmfalcon.model.design import Design
from openmmfalcon.molecule.coordinates import ANGLE, Coordinate, Kind, ZMatrix
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.molecule.zmatrix import build_zmatrix

# Up to this many soft coordinates, a narrow warp learns as much as a wide one, and sooner.
FEW_SOFT = 13

_NEAR = 10
_SOFT_NEAR_SOFT = 5
_SOFT_NEAR_STIFF = 2


def design_model(molecule: Molecule) -> Design:
    """Choose coordinates for `molecule`, and size the networks from the number of soft ones."""
    zmatrix = build_zmatrix(molecule)
    layout = _Layout(zmatrix, nx.Graph(molecule.bonds))
    level = {each: layout.level(each) for each in zmatrix.stiff}
    soft, stiff = zmatrix.soft, tuple(sorted(zmatrix.stiff, key=level.__getitem__))
    levels = [level[each] for each in stiff]
    earlier = [stiff[: levels.index(level[each])] for each in stiff]
    return Design(
        zmatrix=replace(zmatrix, stiff=stiff),
        level_sizes=list(Counter(levels).values()),
        near=[(layout.nearest(*pair, 3) + [-1] * _NEAR)[:_NEAR] for pair in zip(stiff, earlier, strict=True)],
        soft_near_soft=[layout.nearest(each, soft, 1)[:_SOFT_NEAR_SOFT] for each in soft],
        soft_near_stiff=[layout.nearest(each, soft, 1)[:_SOFT_NEAR_STIFF] for each in stiff],
        reach=[0.15 if zmatrix.bond(each) else 1.0 if layout.is_skeletal(each) else 0.25 for each in stiff],
        influence=[[layout.influence(each, other) for other in soft[:index]] for index, each in enumerate(soft)],
        walls=min(1 + len(soft) // 4, 4),
        site_width=12,
        stiff_width=min(32 * (1 + len(soft) // 5), 128),
        warp_width=32 if len(soft) <= FEW_SOFT else 64,
        warp_depth=2 if len(soft) <= 6 else 3,
        flow_width=32,
        flow_depth=2,
        flow_harmonics=2,
    )


class _Layout:
    """Where in the bond graph each coordinate acts."""

    def __init__(self, zmatrix: ZMatrix, graph: nx.Graph) -> None:
        self._zmatrix, self._graph = zmatrix, graph
        self._distance = np.zeros((max(graph) + 1,) * 2, int)
        for atom, lengths in nx.all_pairs_shortest_path_length(graph):
            self._distance[atom, list(lengths)] = list(lengths.values())
        self._number = {each: number for number, each in enumerate(zmatrix.soft + zmatrix.stiff)}
        self._skeletal = np.array([self.is_skeletal(each) for each in self._number])
        ends = np.array([(site[0], site[-1]) for site in map(self._atoms, self._number)]).T
        steps = [self._distance[np.ix_(a, b)] for a in ends for b in ends]
        self._fewest_steps, self._most_steps = np.min(steps, 0), np.max(steps, 0)

    def is_skeletal(self, coordinate: Coordinate) -> bool:
        """Whether it moves more than one end atom."""
        return self._graph.degree[self._zmatrix.rows[coordinate.row].atom] > 1

    def nearest(self, coordinate: Coordinate, others: Sequence[Coordinate], handicap: int) -> list[int]:
        """Indices into `others` by distance, where that of one that moves only an end atom counts `handicap` times."""
        row, columns = self._number[coordinate], [self._number[other] for other in others]
        fewest = self._fewest_steps[row, columns] * np.where(self._skeletal[columns], 1, handicap)
        return np.lexsort((self._most_steps[row, columns], fewest)).tolist()

    def influence(self, coordinate: Coordinate, other: Coordinate) -> float:
        """Neighbours matter most. Distant parts matter through contacts, which an end group hardly changes."""
        if self._fewest_steps[self._number[coordinate], self._number[other]] <= 2:
            return 1.0
        return (0.5 if self.is_skeletal(other) else 0.1) * (1.0 if self.is_skeletal(coordinate) else 0.4)

    def level(self, coordinate: Coordinate) -> tuple[int, int]:
        """Wide, out-of-plane coordinates come first, since their squares shift the narrow ones, and lengths last.

        Neighbours along the skeleton get different levels, so that their coupling can depend on the torsions.
        """
        rows = self._zmatrix.rows
        row, bends = rows[coordinate.row], coordinate.column == ANGLE
        depth = int(self._distance[self._zmatrix.root, row.parent])
        if self._zmatrix.bond(coordinate):
            return 4, 2
        if row.kind is not Kind.OFFSET:
            if not bends:
                return 0, depth // 3 % 2
            return (2, depth % 3) if self.is_skeletal(coordinate) else (3, 2)
        if not bends and self._graph.degree[row.parent] == 3:
            return 1, 0
        is_later = any(other.kind is Kind.OFFSET and other.parent == row.parent for other in rows[: coordinate.row])
        return (3, int(not bends)) if self.is_skeletal(coordinate) else (4, is_later + (not bends))

    def _atoms(self, coordinate: Coordinate) -> tuple[int, ...]:
        row = self._zmatrix.rows[coordinate.row]
        if bond := self._zmatrix.bond(coordinate):
            return bond
        if coordinate.column == ANGLE or row.kind in (Kind.OFFSET, Kind.LINEAR):
            return (row.parent,)
        return row.parent, row.axis
