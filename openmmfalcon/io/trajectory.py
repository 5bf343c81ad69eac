"""Read a user's trajectory as whole, checked frames of the molecule."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.checks import check_bond_lengths, check_finite
from openmmfalcon.molecule.held import HeldConfiguration
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.molecule.snapshot import nanometres

_CHUNK = 2000  # frames
# mdtraj warns if it is given a topology for one of these.
_FORMATS_WITH_TOPOLOGY = {".pdb", ".gro", ".h5", ".hdf5", ".lh5", ".mol2", ".arc", ".cif", ".mmcif", ".pdbx", ".gsd"}


def read_frames(trajectory: Any, molecule: Molecule, *, limit: int) -> np.ndarray:
    """At most `limit` evenly spaced frames, (F, N, 3) in nm, each whole and of this isomer.

    `trajectory` is an mdtraj Trajectory, a path to a file that mdtraj reads, an array or Quantity, or a list of
    Trajectories and paths. Frames in which a held peptide bond or named torsion has crossed over are left out: dynamics
    can do that. Equivalent atoms may be labelled either way.
    """
    frames = _thin((_whole(xyz, box, molecule) for xyz, box in _chunks(trajectory, molecule)), limit)
    check_bond_lengths(frames, molecule.chemistry, molecule.label, "trajectory's frames")
    return _in_held_configuration(frames, molecule)


def _chunks(trajectory: Any, molecule: Molecule) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Runs of positions (F, N, 3), each with its box vectors (F, 3, 3) if it has any."""
    if isinstance(trajectory, str | os.PathLike):
        yield from _file_chunks(Path(trajectory).expanduser(), molecule)
    elif hasattr(trajectory, "xyz"):
        for start in range(0, len(trajectory), _CHUNK):
            chunk = trajectory.slice(slice(start, start + _CHUNK), copy=False)
            yield chunk.xyz, chunk.unitcell_vectors
    elif len(getattr(trajectory, "shape", ())) == 3:
        for start in range(0, len(trajectory), _CHUNK):
            yield nanometres(trajectory[start : start + _CHUNK]), None
    elif isinstance(trajectory, list | tuple) and all(
        isinstance(part, str | os.PathLike) or hasattr(part, "xyz") for part in trajectory
    ):
        for part in trajectory:
            yield from _chunks(part, molecule)
    else:
        frames = nanometres(trajectory)
        yield frames[None] if frames.ndim == 2 else frames, None


def _file_chunks(path: Path, molecule: Molecule) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    import mdtraj

    if not path.exists():
        raise FalconError(f"There is no trajectory at {path}. Check the path.")
    suffix = "".join(path.suffixes[-2:] if path.suffix.lower() == ".gz" else path.suffixes[-1:])
    has_topology = suffix.lower().removesuffix(".gz") in _FORMATS_WITH_TOPOLOGY
    options = {} if has_topology else {"top": mdtraj.Topology.from_openmm(molecule.topology)}
    with tempfile.TemporaryDirectory() as folder:
        # mdtraj picks its reader by the exact extension, and some readers take only ASCII paths.
        readable = Path(folder, f"frames{suffix.lower()}")
        readable.symlink_to(path.resolve())
        try:
            for chunk in mdtraj.iterload(str(readable), chunk=_CHUNK, **options):
                yield chunk.xyz, chunk.unitcell_vectors
        except Exception as error:  # Each of mdtraj's readers fails in its own way.
            raise FalconError(
                f"mdtraj cannot read {path} as frames of {molecule.n_particles} particles: {error}. Check the file's "
                "format, and strip any solvent from it with Trajectory.atom_slice."
            ) from error


def _whole(xyz: np.ndarray, box: np.ndarray | None, molecule: Molecule) -> np.ndarray:
    """Checked float64 frames, in which each particle is at the periodic image nearest to the one it is bonded to."""
    if xyz.ndim != 3 or xyz.shape[1:] != (molecule.n_particles, 3):
        raise FalconError(
            f"The trajectory must have shape (frames, {molecule.n_particles}, 3), one row for each of the System's "
            f"particles, not {xyz.shape}. Strip any solvent with Trajectory.atom_slice."
        )
    check_finite(xyz, "trajectory's frames")
    frames = xyz.astype(np.float64)
    if box is None or not (np.isfinite(box).all() and (np.linalg.det(box) > 0).all()):
        return frames
    graph = molecule.chemistry.graph
    # A PDB file with no crystal gives a box of 1 Å, which OpenMM passes on to its trajectories.
    if np.linalg.norm(box, axis=-1).min() < 2 * max(molecule.chemistry.length(*bond) for bond in graph.bonds):
        return frames
    depth = graph.distances(molecule.atoms[0])
    parents = {atom: min(graph.neighbours[atom], key=depth.__getitem__) for atom in list(depth)[1:]}
    inverse = np.linalg.inv(box)
    for atom, parent in (parents | molecule.virtual_sites).items():
        # A bond is far shorter than the box, so rounding finds the nearest image in a triclinic box too.
        cells = np.round((frames[:, atom] - frames[:, parent])[:, None] @ inverse)
        frames[:, atom] -= (cells @ box)[:, 0]
    return frames


def _thin(chunks: Iterable[np.ndarray], limit: int) -> np.ndarray:
    """Evenly spaced frames from a stream of unknown length. The stride doubles whenever too many are kept."""
    kept: list[np.ndarray] = []
    seen, stride = 0, 1
    for chunk in chunks:
        kept.append(chunk[-seen % stride :: stride].copy())
        seen += len(chunk)
        while sum(map(len, kept)) > 2 * limit:
            kept, stride = [np.concatenate(kept)[::2].copy()], 2 * stride
    if not seen:
        raise FalconError("The trajectory has no frames. Pass one that has, or train without one.")
    frames = np.concatenate(kept)
    return frames[np.linspace(0, len(frames) - 1, min(limit, len(frames))).round().astype(int)]


def _in_held_configuration(frames: np.ndarray, molecule: Molecule) -> np.ndarray:
    stereo = molecule.held.stereogenic()
    crossable = tuple(torsion for torsion in stereo.torsions if torsion.kind in ("peptide bond", "torsion"))
    fixed = HeldConfiguration(stereo.centres, tuple(torsion for torsion in stereo.torsions if torsion not in crossable))
    if flipped := fixed.broken_in(frames, molecule.label):
        raise FalconError(
            f"The trajectory has frames of another stereoisomer: they differ from the start structure at {flipped}. "
            "Use a trajectory of this isomer, or make the sampler from one of its frames."
        )
    torsions = HeldConfiguration(torsions=crossable)
    inside = torsions.contains(frames)
    if not inside.any():
        raise FalconError(
            f"No frame of the trajectory is in the held configuration: they differ from the start structure at "
            f"{torsions.broken_in(frames, molecule.label)}. Free that torsion, or start from one of the frames."
        )
    return frames[inside]
