"""The held configuration: what makes this the molecule it is, and not an isomer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

TorsionKind = Literal["double bond", "allene", "peptide bond", "torsion"]


@dataclass(frozen=True)
class HeldCentre:
    """An atom that keeps its handedness.

    Attributes:
        neighbours: Three or four, in ascending order.
        sign: That of (b − a) · ((c − a) × (d − a)), where a, b, c, d are the `corners`.
        stereogenic: Whether the other sign is another isomer, not only another labelling of equivalent atoms.
    """

    centre: int
    neighbours: tuple[int, ...]
    sign: int
    stereogenic: bool

    @property
    def corners(self) -> tuple[int, ...]:
        """The four neighbours, or the centre and its three."""
        return (self.centre, *self.neighbours)[-4:]


@dataclass(frozen=True)
class HeldTorsion:
    """A dihedral that stays within 90° of `value`, which is in (−π, π].

    Attributes:
        atoms: The middle two ascend. In an allene they are the ends of the axis, and are not bonded.
        kind: Why it is held. A plain "torsion" is held because the user asked.
        stereogenic: Whether the other half of the circle is another isomer or conformer, not only another labelling.
    """

    atoms: tuple[int, int, int, int]
    value: float
    kind: TorsionKind = "torsion"
    stereogenic: bool = True


@dataclass(frozen=True)
class HeldConfiguration:
    """Equal for any two conformers of one isomer whose atoms are labelled alike."""

    centres: tuple[HeldCentre, ...] = ()
    torsions: tuple[HeldTorsion, ...] = ()

    def describe(self, label: Callable[[int], str]) -> list[str]:
        """One line for the stereocentres, one for the other centres, and one for each torsion."""
        lines = []
        stereocentres = [label(centre.centre) for centre in self.centres if centre.stereogenic]
        if stereocentres:
            lines.append(f"handedness of the stereocentre{'s' * (len(stereocentres) > 1)} {', '.join(stereocentres)}")
        if others := len(self.centres) - len(stereocentres):
            lines.append(f"labelling of equivalent neighbours at {others} centre{'s' * (others > 1)}")
        for torsion in self.torsions:
            degrees = round(math.degrees(torsion.value))
            shape = {0: "cis", 180: "trans"}.get(degrees, f"near {degrees}°")
            lines.append(f"{torsion.kind} {'-'.join(map(label, torsion.atoms))}: {shape}")
        return lines

    def stereogenic(self) -> "HeldConfiguration":
        """The part that tells isomers apart, without the labelling of equivalent atoms."""
        return HeldConfiguration(
            tuple(centre for centre in self.centres if centre.stereogenic),
            tuple(torsion for torsion in self.torsions if torsion.stereogenic),
        )

    def contains(self, positions: np.ndarray) -> np.ndarray:
        """Whether each of the (F, N, 3) frames has this configuration."""
        return self.margins(positions).min(axis=0, initial=1) > 0

    def broken_in(self, positions: np.ndarray, label: Callable[[int], str]) -> str:
        """The centres and torsions that any of the (F, N, 3) frames has flipped, as text that is empty if none."""
        names = [label(centre.centre) for centre in self.centres]
        names += ["-".join(map(label, torsion.atoms[1:3])) for torsion in self.torsions]
        return ", ".join(name for name, row in zip(names, self.margins(positions), strict=True) if not (row > 0).all())

    def margins(self, positions: np.ndarray) -> np.ndarray:
        """(centres + torsions, F): positive where that one is as held in each of the (F, N, 3) frames."""
        return HeldCheck(self).margins(torch.from_numpy(np.moveaxis(positions, 0, -1).astype(np.float32))).numpy()


class HeldCheck(nn.Module):
    """Maps feature-major positions (N, 3, B) to whether each conformation has the held configuration (B,).

    Both tests are on the three steps b₁, b₂, b₃ along four atoms. A centre's signed volume is V = b₁ · (b₂ × b₃). A
    dihedral has sin φ ∝ |b₂| V and cos φ ∝ (b₁ × b₂) · (b₂ × b₃), which give the sign of cos(φ − value). NaN fails.
    """

    atoms: Tensor
    signs: Tensor
    sines: Tensor
    cosines: Tensor

    def __init__(self, held: HeldConfiguration) -> None:
        super().__init__()
        self.n_centres = len(held.centres)
        quadruples = [centre.corners for centre in held.centres] + [torsion.atoms for torsion in held.torsions]
        atoms = torch.tensor(quadruples, dtype=torch.long).reshape(-1, 4)
        self.register_buffer("atoms", atoms.T.contiguous(), persistent=False)
        for name, values in (
            ("signs", [centre.sign for centre in held.centres]),
            ("sines", [math.sin(torsion.value) for torsion in held.torsions]),
            ("cosines", [math.cos(torsion.value) for torsion in held.torsions]),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).unsqueeze(1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.margins(x) > 0).all(0)

    def margins(self, x: Tensor) -> Tensor:
        """(centres + torsions, B): positive where that centre or torsion is as held."""
        second, third = x.index_select(0, self.atoms[1]), x.index_select(0, self.atoms[2])
        first = second - x.index_select(0, self.atoms[0])
        axis = third - second
        far = _cross(axis, x.index_select(0, self.atoms[3]) - third)
        volumes = (first * far).sum(1)
        n = self.n_centres
        sines = volumes[n:] * axis[n:].square().sum(1).sqrt()
        cosines = (_cross(first[n:], axis[n:]) * far[n:]).sum(1)
        return torch.cat([volumes[:n] * self.signs, sines * self.sines + cosines * self.cosines])


def _cross(a: Tensor, b: Tensor) -> Tensor:
    """The cross product along dimension 1, in whole rows: torch.cross does not vectorise over the batch."""
    ax, ay, az = a.unbind(1)
    bx, by, bz = b.unbind(1)
    return torch.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], dim=1)
