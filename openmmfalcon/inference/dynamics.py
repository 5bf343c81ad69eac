"""Tempered Cartesian dynamics, which finds ring puckers and inversions without using the model's coordinates."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.target import Target

# Equilibrium does not depend on masses, and equal ones allow a longer step.
_MASS, _STEP, _FRICTION = 12.0, 0.002, 8.0  # Da, ps, 1/ps
_CONSTRAINT_SPRING = 3e5  # kJ/mol/nm²
_HOT_KT = 12.0  # kJ/mol: a chair flips within picoseconds, and a carbon does not invert
_HOT_STEPS, _COOLING_STEPS, _SETTLING_STEPS, _MEASURED_STEPS = 800, 500, 300, 300


class Quench(NamedTuple):
    """Final positions (B, N, 3), and each replica's mean energy (B,) in kT over its last steps."""

    positions: Tensor
    mean_energies: Tensor


def quench(
    target: Target,
    start: np.ndarray,
    constraints: Mapping[tuple[int, int], float],
    replicas: int,
    generator: torch.Generator,
) -> Quench:
    """Heat copies of `start` (N, 3), cool them to the target's temperature, and let them settle.

    Each ends thermal within its own basin, but the basins do not have their equilibrium shares. Stiff springs stand
    in for the constraints.
    """
    positions = torch.tensor(start, dtype=torch.float32).repeat(replicas, 1, 1)
    velocities, noise = torch.zeros_like(positions), torch.empty_like(positions)
    first, second = torch.tensor(list(constraints), dtype=torch.long).view(-1, 2).T
    lengths = torch.tensor(list(constraints.values()), dtype=torch.float32)[:, None]
    hot = max(_HOT_KT, target.kt)
    cooling = np.geomspace(hot, target.kt, _COOLING_STEPS).tolist()
    schedule = [hot] * _HOT_STEPS + cooling + [target.kt] * (_SETTLING_STEPS + _MEASURED_STEPS)
    kept = math.exp(-_FRICTION * _STEP)
    history = []
    for kt in schedule:
        energies, forces = target.scorer.energies_and_forces(positions, threads=1, exact=False)
        history.append(energies)
        if constraints:
            bonds = positions[:, first] - positions[:, second]
            pulls = bonds * (_CONSTRAINT_SPRING * (lengths / bonds.norm(dim=2, keepdim=True) - 1))
            forces.index_add_(1, first, pulls).index_add_(1, second, pulls, alpha=-1)
        # The "middle" Langevin scheme.
        positions.add_(velocities.add_(forces, alpha=_STEP / _MASS), alpha=_STEP / 2)
        velocities.mul_(kept).add_(noise.normal_(0, math.sqrt((1 - kept**2) * kt / _MASS), generator=generator))
        positions.add_(velocities, alpha=_STEP / 2)
    return Quench(positions, torch.stack(history[-_MEASURED_STEPS:]).mean(0) / target.kt)
