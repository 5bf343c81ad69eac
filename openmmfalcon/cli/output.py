"""The folder of a molecule's results. Earlier ones are touched only once the new ones are all written."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from openmmfalcon.cli.outcome import Report, Status, uninterrupted
from openmmfalcon.cli.settings import TRAJECTORY_FORMATS
from openmmfalcon.errors import FalconError

ENSEMBLE, MODEL = "ensemble.safetensors", "model.safetensors"
TOPOLOGY, CONFORMERS = "topology.pdb", "conformers.pdb"
PLOTS = ENERGY_PLOT, CONVERGENCE, RAMACHANDRAN = "energies.png", "convergence.png", "ramachandran.png"
SUMMARY_TEXT, SUMMARY_JSON = "summary.txt", "summary.json"
FRAMES = {suffix: f"frames.{suffix}" for suffix in TRAJECTORY_FORMATS}
PREVIOUS = "previous"
_STAGE = ".unfinished-"
# The summary is last, so that where it stands, the rest is complete.
_RESULTS = (ENSEMBLE, MODEL, *FRAMES.values(), TOPOLOGY, CONFORMERS, *PLOTS, SUMMARY_TEXT, SUMMARY_JSON)


def check_output(folder: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Refuse a folder whose files would be lost."""
    if folder.exists() and not folder.is_dir():
        raise FalconError(f"{folder} is a file, and the results need a folder. Name another with --output.")
    existing = _results_in(folder)
    if clashes := {file.resolve() for file in existing} & {file.resolve() for file in inputs}:
        raise FalconError(f"The results would replace the input {min(clashes)}. Name another folder with --output.")
    if existing and not overwrite:
        raise FalconError(f"{existing[-1]} exists already. Name another --output folder, or give `sample` --overwrite.")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder for the new results. Making it shows, before any work, that they can be written."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_STAGE, dir=folder) as stage:
            yield Path(stage)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def remove_stages(folder: Path) -> None:
    """Tidy up after a process that was killed."""
    for stage in folder.glob(f"{_STAGE}*"):
        shutil.rmtree(stage, ignore_errors=True)


def written_files(stage: Path) -> list[str]:
    """The names of the results, once the summaries have joined them."""
    return [*(file.name for file in _results_in(stage)), SUMMARY_TEXT, SUMMARY_JSON]


def publish(stage: Path, report: Report) -> None:
    """Put the staged results in place of the old. A refusal does not destroy an answer, which moves to `PREVIOUS`."""
    folder = stage.parent
    with uninterrupted():
        old = _results_in(folder)
        keep = report["status"] != Status.OK and _holds_answer(folder)
        if keep:
            (folder / PREVIOUS).mkdir(exist_ok=True)
            for file in _results_in(folder / PREVIOUS):
                file.unlink()
        for file in reversed(old):
            if keep:
                shutil.move(file, folder / PREVIOUS)
            else:
                file.unlink()
        for file in _results_in(stage):
            file.replace(folder / file.name)


def _results_in(folder: Path) -> list[Path]:
    return [folder / name for name in _RESULTS if (folder / name).exists()]


def _holds_answer(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / SUMMARY_JSON).read_bytes())["status"] == Status.OK
    return False
