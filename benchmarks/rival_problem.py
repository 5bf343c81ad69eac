"""One question for the methods in the race. It imports no torch, so that each method pays for its own imports."""

from typing import NamedTuple

import numpy as np
import openmm
from openmm import app
from reference import GAS_CONSTANT
from reference_molecule import State
from scipy.special import logsumexp

Result = dict[str, np.ndarray]


class Problem(NamedTuple):
    """`goals` are standard errors in kT. `bias_factor` suits metadynamics to the barrier."""

    system: openmm.System
    topology: app.Topology
    positions: np.ndarray
    temperature: float
    states: list[State]
    goals: tuple[float, ...] = (0.05,)
    bias_factor: float = 8.0

    @property
    def kt(self) -> float:
        return GAS_CONSTANT * self.temperature

    def inside(self, positions: np.ndarray) -> np.ndarray:
        """(states, F), of frames (F, N, 3)."""
        return np.array([state.holds(positions) for state in self.states])


def free_energies(inside: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Of each state against the rest, in kT. Infinite if one of the two was never seen."""
    return np.array([logsumexp(log_weights[~rows]) - logsumexp(log_weights[rows]) for rows in inside])
