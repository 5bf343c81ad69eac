"""Plain and biased MD of alanine dipeptide: crossings into φ > 0, that basin's population, and the cost of a step."""

import argparse
import copy
import math
import time
from pathlib import Path

import numpy as np
import openmm
from openmm import app

from openmmfalcon import FalconSampler
from openmmfalcon.molecule.geometry import dihedral

PHI = (4, 6, 8, 14)
# From Langevin dynamics with Metropolis torsion jumps, for 0 < φ < 132°.
REFERENCE = "0.0213 ± 0.0007"
STEP, STEPS_PER_FRAME, BLOCKS = 0.001, 100, 20


def run(system: openmm.System, start: np.ndarray, nanoseconds: float, seed: int) -> tuple[np.ndarray, float]:
    """Frames (F, N, 3), and the processor seconds of one step."""
    integrator = openmm.LangevinMiddleIntegrator(300, 1, STEP)
    integrator.setRandomNumberSeed(seed)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(start)
    context.setVelocitiesToTemperature(300, seed)
    frames = np.empty((BLOCKS * math.ceil(1000 * nanoseconds / (STEP * STEPS_PER_FRAME * BLOCKS)), *start.shape))
    began = time.process_time()
    for frame in frames:
        integrator.step(STEPS_PER_FRAME)
        frame[:] = context.getState(getPositions=True).getPositions(asNumpy=True)._value
    return frames, (time.process_time() - began) / (len(frames) * STEPS_PER_FRAME)


def crossings(phi: np.ndarray) -> int:
    """Arrivals in the core of the φ > 0 basin from that of the main one. Recrossing the barrier does not count."""
    left, main = (phi > 40) & (phi < 80), (phi > -170) & (phi < -50)
    return int((np.diff(left[left | main].astype(int)) == 1).sum())


def population(phi: np.ndarray, weights: np.ndarray) -> str:
    inside = (phi > 0) & (phi < 132)
    value = weights @ inside
    residuals = (weights * (inside - value)).reshape(BLOCKS, -1).sum(1)
    return f"{value:.4f} ± {residuals.std(ddof=1) * math.sqrt(BLOCKS):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanoseconds", type=float, default=5.0)
    parser.add_argument("--implementation", default="auto", choices=["auto", "torch", "python", "custom"])
    parser.add_argument("--runs", nargs="+", default=["biased", "plain"], choices=["biased", "plain"])
    parser.add_argument("--seed", type=int, default=1, help="of the dynamics; 0 picks one at random")
    options = parser.parse_args()
    pdb = app.PDBFile(str(Path(__file__).parents[1] / "examples" / "structures" / "alanine_dipeptide.pdb"))
    system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
    sampler = FalconSampler(system, pdb.positions, topology=pdb.topology)
    # The file's own structure has φ > 0.
    start = next(x for x in sampler.sample(2000).resample(20).positions._value if dihedral(x, PHI) < -1)
    force = sampler.bias_force(implementation=options.implementation)
    biased = copy.deepcopy(system)
    biased.addForce(force)
    print(f"{force.bias} as a {type(force).__name__}\nreference population: {REFERENCE}\n")
    print("| run | crossings | population | effective share of the frames | µs a step |\n|---|---|---|---|---|")
    for name in options.runs:
        each = biased if name == "biased" else system
        frames, seconds = run(each, start, options.nanoseconds, options.seed)
        weights = force.bias.unbiasing_weights(frames) if each is biased else np.full(len(frames), 1 / len(frames))
        phi, share = np.degrees(dihedral(frames, PHI)), 1 / (weights @ weights) / len(frames)
        print(
            f"| {name} | {crossings(phi)} | {population(phi, weights)} | {share:.2f} | {1e6 * seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
