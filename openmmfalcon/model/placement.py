"""Internal coordinates to positions and back, with the volume element.

Tensors here are feature-major, with the batch last, so that gathering atoms copies whole rows.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from openmmfalcon.molecule.coordinates import ANGLE, DIHEDRAL, LENGTH, X_POINT, Y_POINT, Coordinate, Kind, ZMatrix


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(1, keepdim=True)


def _frame(references: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Origin, three unit vectors and the distance from parent to axis, from the four references (4 L, 3, B)."""
    parent, axis, head, tail = references.chunk(4)
    along, across = axis - parent, head - tail
    distance = _dot(along, along).sqrt()
    along = along / distance
    across = across - _dot(across, along) * along
    across = across * _dot(across, across).rsqrt()
    return parent, along, across, torch.linalg.cross(along, across, dim=1), distance


class Placement(nn.Module):
    """Places all atoms of one depth at once. The first atom is at the origin, and the next two in the xy plane."""

    def __init__(self, zmatrix: ZMatrix, n_particles: int, constraints: Mapping[tuple[int, int], float]) -> None:
        super().__init__()
        depth = {X_POINT: 0, Y_POINT: 0, zmatrix.root: 0}
        for row in zmatrix.rows:
            depth[row.atom] = 1 + max(depth[atom] for atom in row[1:5])
        level = [(depth[row.atom], row.kind is Kind.CLOSURE) for row in zmatrix.rows]
        order = sorted(range(len(level)), key=level.__getitem__)
        rows = [zmatrix.rows[index] for index in order]
        atoms = [X_POINT, Y_POINT, zmatrix.root] + [row.atom for row in rows]
        slot = {atom: index for index, atom in enumerate(atoms)}
        groups = [(closes, len(list(group))) for (_, closes), group in itertools.groupby(sorted(level))]
        self.level_closes = [closes for closes, _ in groups]
        self.level_sizes = [size for _, size in groups]

        free = {coordinate: index for index, coordinate in enumerate(zmatrix.soft + zmatrix.stiff)}
        table = [Coordinate(row, column) for column in (LENGTH, ANGLE, DIHEDRAL) for row in order]
        fixed = [each for each in table if each not in free]
        source = free | {each: len(free) + index for index, each in enumerate(fixed)}
        frame_value = {ANGLE: math.pi / 2, DIHEDRAL: 0.0}
        values = [constraints[bond] if (bond := zmatrix.bond(each)) else frame_value[each.column] for each in fixed]
        # A linear molecule keeps its rotation about its own axis among the coordinates.
        spins_are_fixed = sum(each.column == DIHEDRAL for each in fixed) == 2
        self.log_rotations = math.log(8 * math.pi**2 if spins_are_fixed else 4 * math.pi)

        def rows_of(*kinds: Kind) -> list[int]:
            return [index for index, row in enumerate(rows) if row.kind in kinds]

        def indices(numbers: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
            return nn.Buffer(torch.tensor(numbers, dtype=torch.long), persistent=False)

        self.anchors = nn.Buffer(torch.tensor([1.0, 1.0, 0.0]).diag()[:, :, None], persistent=False)
        self.fixed = nn.Buffer(torch.tensor(values, dtype=torch.float32)[:, None], persistent=False)
        self.source = indices([source[each] for each in table])
        self.free = indices([table.index(each) for each in free])
        self.references = indices([[slot[atom] for atom in row[1:5]] for row in rows])
        self.polar = indices(rows_of(Kind.AXIS, Kind.TORSION, Kind.OFFSET))
        self.linear = indices(rows_of(Kind.LINEAR))
        self.closure = indices(rows_of(Kind.CLOSURE))
        self.atoms = indices(atoms[2:])
        # Virtual sites wait at the origin until they are computed from the atoms.
        self.slots = indices([slot.get(particle, 2) for particle in range(n_particles)])

    def forward(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Positions (N, 3, B) from soft then stiff coordinates (D, B), and the log volume element (B,).

        The element includes overall rotation. It is −∞ outside the coordinates' domain, except that a stiff
        dihedral's range of 2π is left to the caller.
        """
        batch = coordinates.shape[1]
        table = torch.cat([coordinates, self.fixed.expand(-1, batch)]).index_select(0, self.source)
        length, angle, dihedral = table.view(3, -1, batch).unbind()
        sine, turn_x, turn_y = angle.sin(), dihedral.cos(), dihedral.sin()
        # Radius squared times the sine; a factor that is not positive marks a point outside the domain.
        inside = (length > 0) & (angle > 0) & (angle < math.pi)
        factors = [(length.square() * sine * inside).index_select(0, self.polar)]
        local = torch.stack([angle.cos(), sine * turn_x, sine * turn_y], 1)
        if self.linear.numel() > 0:
            p, q, r = angle[self.linear], dihedral[self.linear], length[self.linear]
            stretch = 2 / (1 + p.square() + q.square())
            local = local.index_copy(0, self.linear, torch.stack([1 - stretch, stretch * p, stretch * q], 1))
            factors.append((r * stretch).square() * (r > 0))
        steps = (local * length[:, None]).split(self.level_sizes)

        placed = self.anchors.expand(-1, -1, batch)
        start = 0
        for level, size in enumerate(self.level_sizes):
            stop = start + size
            origin, along, across, normal, distance = _frame(
                placed.index_select(0, self.references[start:stop].T.flatten())
            )
            x, y, z = steps[level].chunk(3, 1)
            if self.level_closes[level]:
                near, far = length[start:stop, None], angle[start:stop, None]
                x = (near.square() - far.square() + distance.square()) / (2 * distance)
                height_squared = near.square() - x.square()
                height = height_squared.clamp_min(1e-8).sqrt()
                y, z = height * turn_x[start:stop, None], height * turn_y[start:stop, None]
                factors.append((near * far / distance * ((height_squared > 1e-8) & (near > 0) & (far > 0)))[:, 0])
            placed = torch.cat([placed, origin.addcmul(x, along).addcmul(y, across).addcmul(z, normal)])
            start = stop
        log_volume = torch.cat(factors).log().sum(0) + self.log_rotations
        return placed.index_select(0, self.slots), log_volume

    def measure(self, positions: Tensor) -> Tensor:
        """The coordinates (D, B) of positions (N, 3, B) in any frame, with dihedrals in (−π, π]."""
        atoms = positions[self.atoms] - positions[self.atoms[:1]]
        placed = torch.cat([self.anchors[:2].expand(-1, -1, atoms.shape[2]), atoms])
        origin, along, across, normal, distance = _frame(placed[self.references.T.flatten()])
        x, y, z = (_dot(atoms[1:] - origin, unit)[:, 0] for unit in (along, across, normal))
        height = y.hypot(z)
        length, angle, dihedral = x.hypot(height), height.atan2(x), z.atan2(y)
        angle[self.closure] = height.hypot(distance[:, 0] - x)[self.closure]
        angle[self.linear], dihedral[self.linear] = ((part / (length - x))[self.linear] for part in (y, z))
        return torch.cat([length, angle, dihedral])[self.free]
