"""The shape of a model: its coordinates, how they are wired to each other, and the sizes of its networks."""

from dataclasses import dataclass, replace
from typing import Any

from openmmfalcon.molecule.coordinates import ZMatrix


@dataclass(frozen=True)
class Design:
    """Stored with a model, so that it opens the same whatever start structure comes with it.

    Attributes:
        level_sizes: The stiff coordinates are drawn in levels of these sizes.
        near: For each stiff coordinate, the nearest ones of earlier levels, padded with −1.
        soft_near_soft, soft_near_stiff: For each soft and each stiff coordinate, the nearest soft ones.
        reach: How freely each stiff coordinate answers to contacts, up to 1.
        influence: How freely each soft coordinate answers to each earlier one, up to 1.
        walls: The number of directions in which contacts may squeeze the stiff coordinates.
    """

    zmatrix: ZMatrix
    level_sizes: list[int]
    near: list[list[int]]
    soft_near_soft: list[list[int]]
    soft_near_stiff: list[list[int]]
    reach: list[float]
    influence: list[list[float]]
    walls: int
    site_width: int
    stiff_width: int
    warp_width: int
    warp_depth: int
    flow_width: int
    flow_depth: int
    flow_harmonics: int

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Design":
        """Undo `dataclasses.asdict` and a trip through JSON."""
        return replace(cls(**fields), zmatrix=ZMatrix.from_json(fields["zmatrix"]))
