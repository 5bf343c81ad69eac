"""Internal coordinates: which atoms each atom is placed from, and which of its three numbers are soft."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

# Two fixed points that stand in for missing references of the first atoms.
X_POINT, Y_POINT = -2, -1


class Kind(StrEnum):
    """What a row's three numbers mean. The first is always the length of the bond to the parent."""

    AXIS = "axis"
    """The second atom, which fixes the frame's axis: only the length is free."""
    TORSION = "torsion"
    """Length, angle, and the torsion about the parent's own bond. Each bond has at most one."""
    OFFSET = "offset"
    """Length, angle, and the dihedral offset from another neighbour of the parent."""
    CLOSURE = "closure"
    """Closes a ring: the lengths of both bonds, and the flap about the line between their far ends."""
    LINEAR = "linear"
    """Length, and two stereographic coordinates of the bend, which are regular at 180°."""


class Row(NamedTuple):
    """`atom` is bonded to `parent`. Its polar axis points to `axis`, and its dihedral starts at `tail` → `head`."""

    atom: int
    parent: int
    axis: int
    head: int
    tail: int
    kind: Kind


class Coordinate(NamedTuple):
    """One of a row's three numbers."""

    row: int
    column: int


LENGTH, ANGLE, DIHEDRAL = 0, 1, 2


@dataclass(frozen=True)
class ZMatrix:
    """Rows in placement order, and the free coordinates. Any other is constrained or fixes the frame."""

    root: int
    rows: tuple[Row, ...]
    soft: tuple[Coordinate, ...]
    stiff: tuple[Coordinate, ...]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ZMatrix":
        """Undo `dataclasses.asdict` and a trip through JSON."""
        return cls(
            fields["root"],
            tuple(Row._make([*row[:-1], Kind(row[-1])]) for row in fields["rows"]),
            tuple(map(Coordinate._make, fields["soft"])),
            tuple(map(Coordinate._make, fields["stiff"])),
        )

    def relabelled(self, labels: dict[int, int]) -> "ZMatrix":
        """The same coordinates, with these atoms renamed."""
        rows = tuple(Row._make([*(labels.get(atom, atom) for atom in row[:5]), row.kind]) for row in self.rows)
        return replace(self, root=labels.get(self.root, self.root), rows=rows)

    @property
    def may_fold(self) -> bool:
        """Whether there are enough soft coordinates for a fold that changes to a few at a time cannot reach."""
        return len(self.soft) > 7

    @property
    def has_rings_or_inversions(self) -> bool:
        return any(
            row.kind is Kind.CLOSURE or (row.kind is Kind.OFFSET and Coordinate(index, DIHEDRAL) in self.soft)
            for index, row in enumerate(self.rows)
        )

    def is_angle(self, coordinate: Coordinate, column: int) -> bool:
        """Whether this is a bond angle (column `ANGLE`) or a dihedral (`DIHEDRAL`), and no length or linear bend."""
        is_linear = self.rows[coordinate.row].kind is Kind.LINEAR
        return coordinate.column == column and not is_linear and not self.bond(coordinate)

    def bond(self, coordinate: Coordinate) -> tuple[int, int] | None:
        """The sorted pair of atoms whose distance this coordinate is, if it is a length."""
        row = self.rows[coordinate.row]
        if coordinate.column == LENGTH:
            return min(row.atom, row.parent), max(row.atom, row.parent)
        if coordinate.column == ANGLE and row.kind is Kind.CLOSURE:
            return min(row.atom, row.axis), max(row.atom, row.axis)
        return None
