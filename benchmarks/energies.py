"""Times `BatchedEnergy` on one core against a Python loop over a Context on its fastest platform.

    python benchmarks/energies.py               # four peptides, built here
    python benchmarks/energies.py FOLDER ...    # folders that hold system.xml and start.pdb
    python benchmarks/energies.py --floor 3.9   # the paper's peptides against their arithmetic floor at 3.9 GHz

Times are processor microseconds per conformation. The error is the largest difference from the Reference platform
over thermal conformations, in kJ/mol.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openmm
import torch
from alanines import PAPER, Peptide, peptide
from openmm import app, unit

from openmmfalcon.batched_energy import BatchedEnergy
from openmmfalcon.energy.kernels import Kernels
from openmmfalcon.energy.lowering import may_have_kernel

PEPTIDES = {"Ace-A-Nme": "ACE ALA NME", "AAAAAA": " ".join(["ALA"] * 6)}
FORCE_FIELDS = {
    "GBSAOBCForce": ("amber99sbildn.xml", "amber99_obc.xml"),
    "CustomGBForce": ("amber14-all.xml", "implicit/obc1.xml"),
}
PLATFORMS = {"Reference": {}, "CPU": {"Threads": "1"}}
FRAMES = 50
LANES, INSTRUCTIONS_PER_CYCLE = 16, 4  # Zen 5 starts two 512-bit multiplications and two additions in a cycle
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


def microseconds(score: Callable[[Any], object], frames: np.ndarray | torch.Tensor) -> float:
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


def report_floor(gigahertz: float) -> None:
    """The floor is the time that the kernels' arithmetic instructions would take if none waited or was a division."""
    print(f"{'case':14}{'scored':>8}{'instructions':>14}{'floor':>8}{'measured':>10}{'ratio':>8}")
    for name in PAPER:
        system, _, start, _ = Peptide.named(name)
        kernels = Kernels(system, [i for i, force in enumerate(system.getForces()) if may_have_kernel(force)], {})
        batch = torch.from_numpy(np.resize(thermal_frames(system, start), (1024, *start.shape))).float()
        for kind, with_forces in (("energy", False), ("forces", True)):
            if not all(counts := kernels.arithmetic(with_forces)):
                raise SystemExit("The instructions are counted in AVX-512 machine code, which this machine cannot run.")
            floor = sum(counts) / (LANES * INSTRUCTIONS_PER_CYCLE * 1e3 * gigahertz)
            ours = microseconds(partial(kernels.evaluate, kernels.forces, with_forces=with_forces, threads=1), batch)
            print(f"{name:14}{kind:>8}{sum(counts):14,}{floor:8.2f}{ours:10.2f}{ours / floor:7.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--batch", type=int, default=20_000, help="conformations in a batch (default: %(default)s)")
    parser.add_argument("--floor", type=float, metavar="GHZ", help="compare with the arithmetic floor at this clock")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.floor:
        report_floor(arguments.floor)
        return
    columns = "".join(f"{kind + ': loop':>14}{'batched':>9}{'ratio':>8}" for kind in ("energy", "forces"))
    print(f"{'case':26}{'atoms':>6}{'error':>9}{columns}")
    for case in map(read_case, arguments.folders) if arguments.folders else built_cases():
        report(*case, arguments.batch)


if __name__ == "__main__":
    main()
