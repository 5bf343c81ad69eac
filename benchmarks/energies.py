"""Times `BatchedEnergy` on one core against a Python loop over a Context on its fastest platform.

    python benchmarks/energies.py               # four peptides, built here
    python benchmarks/energies.py FOLDER ...    # folders that hold system.xml and start.pdb

Times are processor microseconds per conformation. The error is the largest difference from the Reference platform
over thermal conformations, in kJ/mol.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openmm
import torch
from alanines import peptide
from openmm import app, unit

from openmmfalcon.batched_energy import BatchedEnergy

PEPTIDES = {"Ace-A-Nme": "ACE ALA NME", "AAAAAA": " ".join(["ALA"] * 6)}
FORCE_FIELDS = {
    "GBSAOBCForce": ("amber99sbildn.xml", "amber99_obc.xml"),
    "CustomGBForce": ("amber14-all.xml", "implicit/obc1.xml"),
}
PLATFORMS = {"Reference": {}, "CPU": {"Threads": "1"}}
FRAMES = 50
Case = tuple[str, openmm.System, np.ndarray]


def built_cases() -> Iterator[Case]:
    for name, sequence in PEPTIDES.items():
        for solvent, files in FORCE_FIELDS.items():
            system, _, positions = peptide(sequence, files)
            yield f"{name}, {solvent}", system, positions


def read_case(folder: Path) -> Case:
    system = openmm.XmlSerializer.deserialize((folder / "system.xml").read_text())
    positions = app.PDBFile(str(folder / "start.pdb")).getPositions(asNumpy=True)
    return folder.name, system, positions.value_in_unit(unit.nanometer)


def make_context(system: openmm.System, platform: str) -> openmm.Context:
    integrator = openmm.LangevinMiddleIntegrator(300.0, 20.0, 0.001)
    integrator.setRandomNumberSeed(1)
    return openmm.Context(system, integrator, openmm.Platform.getPlatformByName(platform), PLATFORMS[platform])


def thermal_frames(system: openmm.System, start: np.ndarray) -> np.ndarray:
    context = make_context(system, "CPU")
    context.setPositions(start)
    openmm.LocalEnergyMinimizer.minimize(context, maxIterations=50)
    context.getIntegrator().step(300)
    frames = []
    for _ in range(FRAMES):
        context.getIntegrator().step(20)
        frames.append(context.getState(getPositions=True).getPositions(asNumpy=True).value_in_unit(unit.nanometer))
    return np.array(frames)


def loop(context: openmm.Context, frames: np.ndarray, with_forces: bool = False) -> list[unit.Quantity]:
    results = []
    for frame in frames:
        context.setPositions(frame)
        state = context.getState(getEnergy=not with_forces, getForces=with_forces)
        results.append(state.getForces(asNumpy=True) if with_forces else state.getPotentialEnergy())
    return results


def microseconds(score: Callable[[Any], object], frames: Sized) -> float:
    """The best of three runs."""
    seconds = []
    for _ in range(3):
        began = time.process_time()
        score(frames)
        seconds.append(time.process_time() - began)
    return 1e6 * min(seconds) / len(frames)


def report(name: str, system: openmm.System, start: np.ndarray, size: int) -> None:
    frames = thermal_frames(system, start)
    batch = np.resize(frames, (size, *start.shape))
    batched = BatchedEnergy(system, threads=1)
    contexts = [make_context(system, platform) for platform in PLATFORMS]
    exact = [energy.value_in_unit(unit.kilojoule_per_mole) for energy in loop(contexts[0], frames)]
    error = np.abs(batched.energies(frames).value_in_unit(unit.kilojoule_per_mole) - exact).max()
    row = f"{name:26}{len(start):6}{error:9.5f}"
    for with_forces, score in ((False, batched.energies), (True, batched.forces)):
        looped = min(microseconds(partial(loop, context, with_forces=with_forces), frames) for context in contexts)
        ours = microseconds(score, batch)
        row += f"{looped:14.1f}{ours:9.2f}{looped / ours:7.1f}x"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--batch", type=int, default=20_000, help="conformations in a batch (default: %(default)s)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    columns = "".join(f"{kind + ': loop':>14}{'batched':>9}{'ratio':>8}" for kind in ("energy", "forces"))
    print(f"{'case':26}{'atoms':>6}{'error':>9}{columns}")
    for case in map(read_case, arguments.folders) if arguments.folders else built_cases():
        report(*case, arguments.batch)


if __name__ == "__main__":
    main()
