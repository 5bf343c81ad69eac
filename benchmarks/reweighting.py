"""Reweights alanine dipeptide against samplers of the new targets, and a toy chain against its exact answers."""

import argparse
import sys
from pathlib import Path
from time import process_time

import numpy as np
from openmm import app

from openmmfalcon import FalconSampler, UnreliableEstimateError

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from funnels import beads, exact
from molecules import STRUCTURES

FUNNELS = {
    "none": {"wall": 12},
    "broad": {"depth": 66},
    "broad and shallow": {"depth": 58},
    "narrow": {"depth": 75, "sharpness": 30},
    "a needle": {"depth": 82, "sharpness": 300},
}


def dipeptide() -> None:
    pdb = app.PDBFile(str(STRUCTURES / "alanine_dipeptide.pdb"))
    water = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
    vacuum = app.ForceField("amber99sbildn.xml").createSystem(pdb.topology)
    targets = {"water": (water, 300), "vacuum": (vacuum, 300), "water at 600 K": (water, 600)}
    ensembles = {
        name: FalconSampler(system, pdb.positions, topology=pdb.topology, temperature=temperature).sample(100_000)
        for name, (system, temperature) in targets.items()
    }
    for old, new in (("water", "vacuum"), ("vacuum", "water"), ("water", "water at 600 K")):
        started = process_time()
        result = ensembles[old].reweight(targets[new][0], temperature=targets[new][1])
        print(
            f"{old} to {new}: {result.diagnostics.reweighted}, {process_time() - started:.1f} s, "
            f"F = {result.free_energy()}, and sampled anew {ensembles[new].free_energy()}"
        )


def funnels(repeats: int) -> None:
    sampler = FalconSampler(*beads(), seed=0)
    for name, parameters in FUNNELS.items():
        (system, _), (truth, population) = beads(**parameters), exact(**parameters)
        for calls in (None, 1500):
            scores = []
            for _ in range(repeats):
                try:
                    found = sampler.sample(20_000).reweight(system, max_energy_calls=calls, bridge_size=1024)
                except UnreliableEstimateError:
                    continue
                estimate = found.free_energy()
                scores.append(abs(estimate.value._value - truth) / estimate.error._value)
            wrong = int(np.sum(np.array(scores) > 4))
            print(
                f"funnel {name} ({population:.0%}), max_energy_calls={calls}: "
                f"{len(scores) - wrong} right, {repeats - len(scores)} refused, {wrong} beyond four errors"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="for each funnel and budget")
    repeats = parser.parse_args().repeats
    dipeptide()
    funnels(repeats)
