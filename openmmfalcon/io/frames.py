"""Writes conformations as DCD, XTC or PDB, and their weights as CSV."""

import errno
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from openmm import app

from openmmfalcon.errors import FalconError
from openmmfalcon.inference.weights import Draws
from openmmfalcon.io.atomic import replacing
from openmmfalcon.io.paths import write_failure

_CHUNK = 10_000  # frames
_FARTHEST = 99.0  # nm: PDB's columns hold no more
_DCD_HEADER = 276  # bytes


def write_frames(path: Path, draws: Draws, weights: np.ndarray, topology: app.Topology, weighted: bool) -> list[Path]:
    """Write every draw, and if `weighted` a table of `weights` beside them. Both files are replaced, or neither."""
    if path.suffix.lower() not in _WRITERS:
        raise FalconError(f"Cannot tell a trajectory format from the name {path}. End it with .dcd, .xtc or .pdb.")
    table = path.with_name(f"{path.name}.weights.csv")
    # An earlier table would otherwise pass for the weights of the new frames.
    paths = [path, table] if weighted or table.exists() else [path]
    try:
        with replacing(*paths) as (frames_file, *table_files):
            with _ascii_route(frames_file) as route:
                _WRITERS[path.suffix.lower()](route, draws, topology)
            for file in table_files:
                _write_table(file, weights, draws.energies)
    except (OSError, RuntimeError) as error:
        raise write_failure("trajectory", path, error) from error
    return paths


@contextmanager
def _ascii_route(path: Path) -> Iterator[Path]:
    """`path` by way of a link to its folder. mdtraj's DCD and XTC code takes only ASCII paths."""
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "folder")
        link.symlink_to(path.parent)
        yield link / path.name


def _chunks(draws: Draws) -> Iterator[np.ndarray]:
    """Positions in nm. A draw of weight zero may be anything, so the heaviest stands in for any that no file holds."""
    heaviest = draws.positions[draws.log_weights.argmax()]
    for start in range(0, len(draws), _CHUNK):
        chunk = draws.positions[start : start + _CHUNK].copy()
        unfit = ~(abs(chunk) < _FARTHEST).all((1, 2))
        chunk[unfit & np.isneginf(draws.log_weights[start : start + _CHUNK])] = heaviest
        yield chunk


def _write_dcd(path: Path, draws: Draws, topology: app.Topology) -> None:
    from mdtraj.formats import DCDTrajectoryFile

    # mdtraj reports a full disk as a TypeError, or not at all.
    with suppress(TypeError), DCDTrajectoryFile(str(path), "w") as file:
        for chunk in _chunks(draws):
            file.write(10 * chunk)
    if path.stat().st_size < _DCD_HEADER + len(draws) * 12 * (topology.getNumAtoms() + 2):
        raise OSError(errno.EIO, "The file came out incomplete")


def _write_xtc(path: Path, draws: Draws, topology: app.Topology) -> None:
    from mdtraj.formats import XTCTrajectoryFile

    with XTCTrajectoryFile(str(path), "w") as file:
        for index, chunk in enumerate(_chunks(draws)):
            steps = index * _CHUNK + np.arange(len(chunk), dtype=np.int32)
            file.write(chunk, time=steps.astype(np.float32), step=steps)
    # mdtraj does not report a disk that fills up as the file is closed.
    with XTCTrajectoryFile(str(path)) as file:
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
