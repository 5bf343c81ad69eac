"""The hand-written loops that make this project's references: dynamics with Metropolis jumps of rigid torsions."""

import tempfile
from pathlib import Path

import numpy as np
from alanines import Peptide
from reference import run_reference
from rival_problem import Problem, Result, free_energies


def torsion_jumps(problem: Problem, seconds: float, seed: int) -> Result:
    """Peptides without constraints get the chain that is built for their φ > 0 basins."""
    if problem.system.getNumConstraints():
        run = run_reference(problem.system, problem, problem.temperature, seconds, seed=seed, states=problem.states)
        populations = np.array([state["population"][0] for state in run["states"]])
        return {"values": np.log(1 - populations) - np.log(populations)}
    with tempfile.TemporaryDirectory() as folder:
        chain = Peptide(*problem[:4]).reference(Path(folder), seconds, seed)
    return {"values": free_energies(problem.inside(chain.frames), np.log(chain.weights)), "seconds": chain.seconds}
