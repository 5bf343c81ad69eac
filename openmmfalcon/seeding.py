"""Start molecular dynamics from one conformation."""

import math

import numpy as np
import openmm
from openmm import app, unit

from openmmfalcon.errors import FalconError
from openmmfalcon.training.progress import notify


def seed_simulation(
    simulation: app.Simulation | openmm.Context, positions: np.ndarray, temperature: float, rng: np.random.Generator
) -> None:
    """Set (N, 3) positions in nm, with constraints met and virtual sites placed, and velocities at `temperature` K."""
    context = getattr(simulation, "context", simulation)
    if not isinstance(context, openmm.Context):
        raise FalconError(f"seed needs an OpenMM Simulation or Context, not {type(simulation).__name__}.")
    particles = context.getSystem().getNumParticles()
    if particles != len(positions):
        raise FalconError(
            f"The simulation has {particles} particles, but the ensemble has {len(positions)}. Seed a simulation of "
            "the System that was sampled. To start in explicit solvent, take ensemble.resample(1).positions[0], "
            "solvate it with Modeller.addSolvent and equilibrate: the weights do not carry over to another System."
        )
    integrator = context.getIntegrator()
    if hasattr(integrator, "getTemperature"):
        thermostat = integrator.getTemperature().value_in_unit(unit.kelvin)
        if not math.isclose(thermostat, temperature, rel_tol=1e-3):
            notify(
                f"The ensemble is at {temperature:g} K and the integrator at {thermostat:g} K, so equilibrate first."
            )
    context.setPositions(positions.astype(np.float64))
    context.applyConstraints(integrator.getConstraintTolerance())
    context.computeVirtualSites()
    context.setVelocitiesToTemperature(temperature, int(rng.integers(1, 2**31)))
