"""The shape of a model: its coordinates, how the stiff ones are wired, and the sizes of its networks."""

from dataclasses import dataclass, replace
from typing import Any

import networkx as nx

from openmmfalcon.molecule.coordinates import ANGLE, Coordinate, Kind, ZMatrix
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.molecule.zmatrix import build_zmatrix

_NEAR = 7


@dataclass(frozen=True)
class Design:
    """Stored with a model, so that it opens the same whatever start structure comes with it."""

    zmatrix: ZMatrix
    level_sizes: list[int]
    near: list[list[int]]
    stiff_width: int
    warp_width: int
    warp_depth: int
    flow_width: int
    flow_depth: int
    flow_harmonics: int

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Design":
        """Undo `dataclasses.asdict` and a trip through JSON."""
        return cls(**fields | {"zmatrix": ZMatrix.from_json(fields["zmatrix"])})


def design_model(molecule: Molecule) -> Design:
    """Choose coordinates for `molecule`, and size the networks from the number of soft ones."""
    zmatrix = build_zmatrix(molecule)
    graph = nx.Graph(molecule.bonds)
    level = {each: _level(zmatrix, graph, each) for each in zmatrix.stiff}
    stiff = sorted(zmatrix.stiff, key=level.__getitem__)
    distance = dict(nx.all_pairs_shortest_path_length(graph))
    site = {each: _site(zmatrix, each) for each in stiff}

    def nearest(coordinate: Coordinate) -> list[int]:
        def separation(index: int) -> tuple[int, int]:
            steps = [distance[a][b] for a in site[coordinate] for b in site[stiff[index]]]
            return min(steps), max(steps)

        earlier = [index for index, other in enumerate(stiff) if level[other] < level[coordinate]]
        return (sorted(earlier, key=separation) + [-1] * _NEAR)[:_NEAR]

    levels = sorted(level.values())
    n_soft = len(zmatrix.soft)
    return Design(
        zmatrix=replace(zmatrix, stiff=tuple(stiff)),
        level_sizes=[levels.count(each) for each in sorted(set(levels))],
        near=[nearest(each) for each in stiff],
        stiff_width=min(32 * (1 + n_soft // 2), 256),
        warp_width=32 if n_soft <= 6 else 64,
        warp_depth=2 if n_soft <= 6 else 3,
        flow_width=32,
        flow_depth=2,
        flow_harmonics=2,
    )


def _site(zmatrix: ZMatrix, coordinate: Coordinate) -> tuple[int, ...]:
    """The atoms at which a coordinate bends the molecule."""
    row = zmatrix.rows[coordinate.row]
    if bond := zmatrix.bond(coordinate):
        return bond
    if coordinate.column == ANGLE or row.kind in (Kind.OFFSET, Kind.LINEAR):
        return (row.parent,)
    return row.parent, row.axis


def _level(zmatrix: ZMatrix, graph: nx.Graph, coordinate: Coordinate) -> int:
    """Wide, out-of-plane coordinates come first, since their squares shift the narrow ones."""
    row = zmatrix.rows[coordinate.row]
    if zmatrix.bond(coordinate):
        return 5
    if row.kind is not Kind.OFFSET:
        return 2 if coordinate.column == ANGLE else 0
    is_later_offset = any(
        other.kind is Kind.OFFSET and other.parent == row.parent for other in zmatrix.rows[: coordinate.row]
    )
    if coordinate.column == ANGLE:
        return 3 + is_later_offset
    return 1 if graph.degree[row.parent] == 3 else 4 + is_later_offset
