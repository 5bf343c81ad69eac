"""Batched Cartesian dynamics on the System's forces alone, which finds and explores folds that the model lacks."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.target import Target

# Equilibrium does not depend on masses, and equal ones allow a longer step.
_MASS, _LONGEST_STEP, _FRICTION = 12.0, 0.0035, 4.0  # Da, ps, 1/ps
_LARGEST_TURN = 1.4  # radians of a bond's vibration in one step; 2 is unstable
_CONSTRAINT_SPRING = 3e5  # kJ/mol/nm²
_HOT_KT = 12.0  # kJ/mol: a chair flips within picoseconds, and a carbon does not invert
_HOT_STEPS, _COOLING_STEPS, _SETTLING_STEPS, _MEASURED_STEPS = 400, 900, 150, 250

Constraints = Mapping[tuple[int, int], float]


class Run(NamedTuple):
    """Final positions (B, N, 3), and the energies (steps, B) in kT on the way."""

    positions: Tensor
    energies: Tensor


def langevin(
    target: Target, start: Tensor, constraints: Constraints, kts: Sequence[float], generator: torch.Generator
) -> Run:
    """One step at each of `kts` in kJ/mol, from thermal velocities. Stiff springs stand in for the constraints."""
    positions, noise = start.clone(), torch.empty_like(start)
    velocities = torch.empty_like(start).normal_(0, math.sqrt(kts[0] / _MASS), generator=generator)
    first, second = start.new_tensor(list(constraints), dtype=torch.long).view(-1, 2).T
    lengths = start.new_tensor(list(constraints.values()))[:, None]
    step = _stable_step(target)
    kept = math.exp(-_FRICTION * step)
    history = []
    for kt in kts:
        energies, forces = target.scorer.energies_and_forces(positions, threads=1, exact=False)
        history.append(energies)
        if constraints:
            bonds = positions[:, first] - positions[:, second]
            pulls = bonds * (_CONSTRAINT_SPRING * (lengths / bonds.norm(dim=2, keepdim=True) - 1))
            forces.index_add_(1, first, pulls).index_add_(1, second, pulls, alpha=-1)
        # The "middle" scheme.
        positions.add_(velocities.add_(forces, alpha=step / _MASS), alpha=step / 2)
        velocities.mul_(kept).add_(noise.normal_(0, math.sqrt((1 - kept**2) * kt / _MASS), generator=generator))
        positions.add_(velocities, alpha=step / 2)
    return Run(positions, torch.stack(history) / target.kt)


def quench(target: Target, start: Tensor, constraints: Constraints, generator: torch.Generator) -> Run:
    """Heat the replicas `start` (B, N, 3), cool them to the target's temperature, and let them settle.

    Each ends thermal within its own basin, but the basins do not have their equilibrium shares. The energies are
    those of the last steps.
    """
    hot = max(_HOT_KT, target.kt)
    # Folds are chosen in the middle of the range, so its ends are skipped.
    cooling = np.geomspace(
        target.kt + (hot - target.kt) / 2, target.kt + (hot - target.kt) / 10, _COOLING_STEPS
    ).tolist()
    kts = [hot] * _HOT_STEPS + cooling + [target.kt] * (_SETTLING_STEPS + _MEASURED_STEPS)
    positions, energies = langevin(target, start, constraints, kts, generator)
    return Run(positions, energies[-_MEASURED_STEPS:])


def _stable_step(target: Target) -> float:
    """Replicas that blow up find nothing, which would pass for full coverage. The narrowest coordinate is a bond."""
    stiffness = target.kt / float(target.proposal.stiff.cholesky.square().sum(1).min())
    return min(_LONGEST_STEP, _LARGEST_TURN / math.sqrt(2 * stiffness / _MASS))
