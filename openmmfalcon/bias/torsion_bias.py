"""A fitted bias: its forces, and the weights that undo it."""

import copy
import json
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import openmm
from openmm import app, unit

from openmmfalcon import arguments
from openmmfalcon.bias import spline
from openmmfalcon.bias.forces import Implementation, make_force
from openmmfalcon.bias.solute import Solute
from openmmfalcon.errors import FalconError
from openmmfalcon.estimate import thermal_energy
from openmmfalcon.inference.weights import scaled_weights
from openmmfalcon.io.paths import file_path, write_file
from openmmfalcon.molecule.checks import check_finite
from openmmfalcon.molecule.geometry import dihedral
from openmmfalcon.molecule.snapshot import kelvin, nanometres

MOST_TORSIONS = 3

_FORMAT = "openmmfalcon-bias 1"
_LARGEST_STRETCH = 1.6


class TorsionBias:
    """The energy V of a force from `FalconSampler.bias_force`, which has it as its `bias` attribute."""

    def __init__(
        self,
        *,
        torsions: Sequence[Sequence[int]],
        table: np.ndarray,
        barriers: Sequence[float],
        temperature: float,
        lengths: np.ndarray,
        solute: Solute,
    ) -> None:
        """`table` is V in kJ/mol on a periodic grid from −π, and `lengths` (d, 3) are the torsions' bonds in nm."""
        self._torsions = np.array(torsions, dtype=int)
        self._table = table
        self._barriers = list(barriers)
        self._temperature = temperature
        self._lengths = lengths
        self._solute = solute
        self._atoms = np.arange(len(solute.elements))

    def __repr__(self) -> str:
        pairs = zip(self.torsions, self._barriers, strict=True)
        listed = ", ".join(f"{atoms} with a barrier of {height:.0f} kJ/mol" for atoms, height in pairs)
        return f"<TorsionBias at {self._temperature:g} K on {listed}>"

    @property
    def torsions(self) -> list[tuple[int, ...]]:
        """The four particles of each torsion, in the System that the force is for."""
        return [tuple(each) for each in self._atoms[self._torsions].tolist()]

    @property
    def barriers(self) -> unit.Quantity:
        """Without the bias, each torsion's highest pass on the way from its deepest basin to another."""
        return unit.Quantity(np.array(self._barriers), unit.kilojoule_per_mole)

    def force(
        self,
        *,
        topology: app.Topology | None = None,
        atoms: Any = None,
        periodic: bool | None = None,
        implementation: Implementation = "auto",
    ) -> openmm.Force:
        """A new force with this energy. By default it is for a System that starts with the sampled molecule.

        Args:
            topology: That of the System. The molecule is looked for in it, and `atoms` are checked against it.
            atoms: The System's index of the molecule's first particle, or of each of its particles.
            periodic: Whether bonds may cross the box's faces. The default is whether the topology has a box.
            implementation: "torch" for a TorchForce, "python" for a PythonForce, "custom" for a
                CustomCompoundBondForce, or "auto" for the first of those that is installed.
        """
        arguments.check_choice(periodic, "periodic", (None, True, False))
        placed = copy.copy(self)
        placed._atoms = self._solute.locate(topology, atoms)
        if periodic is None:
            box = topology and topology.getPeriodicBoxVectors()
            periodic = box is not None and self._holds_bonds(nanometres(box))
        force = make_force(np.array(placed.torsions), self._table, bool(periodic), implementation)
        force.bias = placed
        return force

    def energies(self, frames: Any, box_vectors: Any = None) -> unit.Quantity:
        """V (F,) in kJ/mol.

        Args:
            frames: An mdtraj Trajectory or positions (F, N, 3), of the whole System or with all but the molecule
                stripped.
            box_vectors: (3, 3) or (F, 3, 3), for positions in which the molecule is split. A Trajectory has its own.
        """
        if isinstance(frames, str | os.PathLike):
            raise FalconError(f"Pass the frames themselves, as from mdtraj.load({str(frames)!r}, top=...).")
        if hasattr(frames, "xyz"):
            frames, box_vectors = frames.xyz, frames.unitcell_vectors if box_vectors is None else box_vectors
        points = self._points(frames)
        bonds = np.diff(points, axis=2)
        if box_vectors is not None:
            box = _checked_box(box_vectors, len(points))
            if self._holds_bonds(box):
                bonds -= np.rint(bonds @ np.linalg.inv(box)) @ box
        self._check_lengths(bonds)
        whole = np.pad(bonds.cumsum(2), ((0, 0), (0, 0), (1, 0), (0, 0)))
        return unit.Quantity(spline.interpolate(self._table, dihedral(whole, range(4)).T), unit.kilojoule_per_mole)

    def unbiasing_weights(self, frames: Any, box_vectors: Any = None, *, temperature: Any = None) -> np.ndarray:
        """Weights (F,) ∝ exp(V / kT) that sum to 1, for frames as in `energies`.

        `temperature` is that of the biased run, if it was not the sampler's.
        """
        kt = thermal_energy(self._temperature if temperature is None else kelvin(temperature))
        weights = scaled_weights(self.energies(frames, box_vectors)._value / kt._value)
        return weights / weights.sum()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. A bias is fitted to random draws, so a later analysis needs this very one."""
        fields = {
            "format": _FORMAT,
            "torsions": self._torsions.tolist(),
            "atoms": self._atoms.tolist(),
            "barriers": self._barriers,
            "temperature": self._temperature,
            "lengths": self._lengths.tolist(),
            "elements": self._solute.elements,
            "bonds": self._solute.bonds,
            "table": self._table.tolist(),
        }
        write_file(path, "bias", json.dumps(fields).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file from `save`."""
        try:
            fields = json.loads(file_path(path, "bias").read_bytes())
            if fields["format"] != _FORMAT:
                raise ValueError(f"its format is {fields['format']!r}")
            bias = cls(
                torsions=fields["torsions"],
                table=np.array(fields["table"], dtype=float),
                barriers=fields["barriers"],
                temperature=fields["temperature"],
                lengths=np.array(fields["lengths"], dtype=float),
                solute=Solute(fields["elements"], fields["bonds"]),
            )
            bias._atoms = np.array(fields["atoms"], dtype=int)
        except (OSError, LookupError, TypeError, ValueError) as error:
            raise FalconError(
                f"Cannot read {path} as a bias ({error}). Name a file that this release's TorsionBias.save wrote."
            ) from error
        return bias

    def _points(self, frames: Any) -> np.ndarray:
        """(F, d, 4, 3) in nm. Only these particles are converted, since a trajectory of water can fill the memory."""
        bare = frames._value if unit.is_quantity(frames) else frames
        if not isinstance(bare, np.ndarray):
            frames = bare = nanometres(frames)
        count = bare.shape[-2] if bare.ndim in (2, 3) and bare.shape[-1] == 3 and bare.size else 0
        if count != len(self._atoms) and count <= self._atoms.max():
            raise FalconError(
                f"The frames must have shape (frames, particles, 3), with all of the System's particles or only the "
                f"molecule's {len(self._atoms)}, not {bare.shape}."
            )
        atoms = self._atoms.argsort().argsort() if count == len(self._atoms) else self._atoms
        points = nanometres(frames[..., atoms[self._torsions], :]).reshape(-1, *self._torsions.shape, 3)
        if not np.isfinite(points).all():
            check_finite(bare.reshape(-1, count, 3), "frames")
        return points

    def _holds_bonds(self, box: np.ndarray) -> bool:
        """Whether this is a real box. A PDB file with no crystal may give one of 1 Å."""
        return np.linalg.norm(box, axis=-1).min() > 2 * _LARGEST_STRETCH * self._lengths.max()

    def _check_lengths(self, bonds: np.ndarray) -> None:
        lengths = np.linalg.norm(bonds, axis=3)
        wrong = (lengths > self._lengths * _LARGEST_STRETCH) | (lengths < self._lengths / _LARGEST_STRETCH**2)
        if wrong.any():
            frame, torsion, bond = np.unravel_index(wrong.argmax(), wrong.shape)
            first, second = self.torsions[torsion][bond : bond + 2]
            raise FalconError(
                f"In frame {frame}, the bonded particles {first} and {second} are {lengths[frame, torsion, bond]:.3f} "
                f"nm apart, not about {self._lengths[torsion, bond]:.3f}. Give frames in nm, of the System that the "
                "force was made for, and pass `box_vectors` if the molecule is split across a periodic box."
            )


def _checked_box(box_vectors: Any, frames: int) -> np.ndarray:
    """(F or 1, 1, 3, 3) in nm."""
    box = nanometres(box_vectors)
    if box.shape not in ((3, 3), (frames, 3, 3)) or not (np.linalg.det(box) > 0).all():
        raise FalconError(
            f"box_vectors must have shape (3, 3) or ({frames}, 3, 3) and enclose a volume, but their shape is "
            f"{box.shape}. Leave them out for frames that are not periodic."
        )
    return box.reshape(-1, 1, 3, 3)
