"""Writes conformations as DCD, XTC or PDB, and their weights as CSV."""

import errno
import io
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from openmm import app

from openmmfalcon.errors import FalconError
from openmmfalcon.inference.weights import Draws
from openmmfalcon.io.atomic import replacing
from openmmfalcon.io.paths import write_failure

_CHUNK = 10_000  # frames
_FARTHEST = 99.0  # nm: PDB's columns hold no more


def write_frames(path: Path, draws: Draws, weights: np.ndarray, topology: app.Topology, weighted: bool) -> list[Path]:
    """Write every draw, and if `weighted` a table of `weights` beside them. Both files are replaced, or neither."""
    if path.suffix.lower() not in _WRITERS:
        raise FalconError(f"Cannot tell a trajectory format from the name {path}. End it with .dcd, .xtc or .pdb.")
    table = path.with_name(f"{path.name}.weights.csv")
    # An earlier table would otherwise pass for the weights of the new frames.
    paths = [path, table] if weighted or table.exists() else [path]
    try:
        with replacing(*paths) as (frames_file, *table_files):
            _WRITERS[path.suffix.lower()](frames_file, draws, topology)
            for file in table_files:
                _write_table(file, weights, draws.energies)
    except (OSError, RuntimeError) as error:
        raise write_failure("trajectory", path, error) from error
    return paths


@contextmanager
def _ascii_route(path: Path) -> Iterator[str]:
    """`path` by way of a link to its folder. mdtraj's XTC code takes only ASCII paths."""
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "folder")
        link.symlink_to(path.parent)
        yield str(link / path.name)


def _chunks(draws: Draws) -> Iterator[np.ndarray]:
    """Positions in nm. A draw of weight zero may be anything, so the heaviest stands in for any that no file holds."""
    heaviest = draws.positions[draws.log_weights.argmax()]
    for start in range(0, len(draws), _CHUNK):
        chunk = draws.positions[start : start + _CHUNK].copy()
        unfit = ~(abs(chunk) < _FARTHEST).all((1, 2))
        chunk[unfit & np.isneginf(draws.log_weights[start : start + _CHUNK])] = heaviest
        yield chunk


def _write_dcd(path: Path, draws: Draws, topology: app.Topology) -> None:
    """CHARMM's layout: Fortran records of the counts, the title and the size, and then of each frame's x, y and z in Å.

    mdtraj's writer makes a dozen system calls for each frame, and does not report a full disk.
    """
    size = topology.getNumAtoms()
    # The number of frames, the first step, the interval, the last step, the time step and the release of CHARMM.
    counts = struct.pack("<4s4i20xf36xi", b"CORD", len(draws), 0, 1, len(draws), 1.0, 24)
    title = struct.pack("<i80s", 1, b"Created by openmmfalcon".ljust(80))
    with path.open("wb") as file:
        for record in (counts, title, struct.pack("<i", size)):
            length = struct.pack("<i", len(record))
            file.write(length + record + length)
        for chunk in _chunks(draws):
            records = np.full((len(chunk), 3, size + 2), 4 * size, dtype="<i4")
            records.view("<f4")[:, :, 1:-1] = 10 * chunk.swapaxes(1, 2)
            file.write(records.data)


def _write_xtc(path: Path, draws: Draws, topology: app.Topology) -> None:
    from mdtraj.formats import XTCTrajectoryFile

    with _ascii_route(path) as route:
        with XTCTrajectoryFile(route, "w") as file:
            for index, chunk in enumerate(_chunks(draws)):
                steps = index * _CHUNK + np.arange(len(chunk), dtype=np.int32)
                file.write(chunk, time=steps.astype(np.float32), step=steps)
        # mdtraj does not report a disk that fills up as the file is closed.
        with XTCTrajectoryFile(route) as file:
            file.seek(len(draws) - 1)
            if len(file.read()[0]) != 1:
                raise OSError(errno.EIO, "The file came out incomplete")


def _write_pdb(path: Path, draws: Draws, topology: app.Topology) -> None:
    # OpenMM lays out one model, and the others only differ in their coordinates. That is many times as fast.
    first = io.StringIO()
    app.PDBFile.writeModel(topology, np.zeros((topology.getNumAtoms(), 3)), first, keepIds=True)
    records = "".join(map(_as_template, first.getvalue().splitlines(keepends=True)))
    template = f"MODEL %8d\n{records}ENDMDL\n"
    frames = (frame for chunk in _chunks(draws) for frame in 10 * chunk)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(template % (number, *frame.ravel().tolist()) for number, frame in enumerate(frames, 1))
        app.PDBFile.writeFooter(topology, file)


def _as_template(record: str) -> str:
    """A line of a PDB file as a %-format that takes its coordinates."""
    parts = (record[:30], record[54:]) if record.startswith(("ATOM", "HETATM")) else (record,)
    return "%8.3f%8.3f%8.3f".join(part.replace("%", "%%") for part in parts)


def _write_table(path: Path, weights: np.ndarray, energies: np.ndarray) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("frame,weight,potential_energy_kj_per_mol\n")
        for start in range(0, len(weights), _CHUNK):
            rows = zip(weights[start : start + _CHUNK].tolist(), energies[start : start + _CHUNK].tolist(), strict=True)
            file.writelines(f"{frame},{weight!r},{energy:.4f}\n" for frame, (weight, energy) in enumerate(rows, start))


_WRITERS = {".dcd": _write_dcd, ".xtc": _write_xtc, ".pdb": _write_pdb}
