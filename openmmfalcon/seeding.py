"""Start molecular dynamics from drawn conformations."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import openmm
from openmm import app, unit

from openmmfalcon.errors import FalconError
from openmmfalcon.estimate import thermal_energy
from openmmfalcon.molecule.snapshot import bath_temperature, current_integrator
from openmmfalcon.progress import notify

_LEAPFROGS = (
    openmm.VerletIntegrator,
    openmm.LangevinIntegrator,
    openmm.LangevinMiddleIntegrator,
    openmm.NoseHooverIntegrator,
)


@dataclass(frozen=True, eq=False, repr=False)
class Seeds:
    """Equally weighted starts for MD, in random order. A heavy draw comes more than once, with other velocities.

    Attributes:
        states: n States with positions and velocities, for `Context.setState`.
        rows: (n,) the draw that each State starts from.
    """

    states: list[openmm.State]
    rows: np.ndarray

    @property
    def repeats(self) -> np.ndarray:
        """(n,) how many of the States, itself included, start from the same draw as each one."""
        _, members, counts = np.unique(self.rows, return_inverse=True, return_counts=True)
        return counts[members]

    @property
    def distinct(self) -> int:
        """The number of different draws."""
        return len(np.unique(self.rows))

    def __repr__(self) -> str:
        return f"<{len(self.states):,} seeds from {self.distinct:,} distinct draws>"


def seed_simulation(
    simulation: app.Simulation | openmm.Context, positions: np.ndarray, temperature: float, rng: np.random.Generator
) -> None:
    """Set (N, 3) positions in nm, with constraints met and virtual sites placed, and velocities at `temperature` K."""
    _start(_fitting_context(simulation, positions, temperature), positions, temperature, rng)


def make_seeds(
    simulation: app.Simulation | openmm.Context,
    positions: np.ndarray,
    rows: np.ndarray,
    temperature: float,
    rng: np.random.Generator,
) -> Seeds:
    """A State for each of these rows of (n, N, 3) positions."""
    # Only the user's own integrator knows its constraints' tolerance, and whether its velocities lag by half a step.
    context = _fitting_context(simulation, positions[rows[0]], temperature)
    before, states = context.getState(getPositions=True, getVelocities=True), []
    try:
        for row in rows:
            _start(context, positions[row], temperature, rng)
            states.append(context.getState(getPositions=True, getVelocities=True))
    finally:
        context.setState(before)
    return Seeds(states, rows)


def _fitting_context(
    simulation: app.Simulation | openmm.Context, positions: np.ndarray, temperature: float
) -> openmm.Context:
    context = getattr(simulation, "context", simulation)
    if not isinstance(context, openmm.Context):
        raise FalconError(f"Seeding needs an OpenMM Simulation or Context, not {type(simulation).__name__}.")
    if (found := context.getSystem().getNumParticles()) != (particles := len(positions)):
        raise FalconError(
            f"The simulation has {found} particles, but the ensemble has {particles}. Seed a simulation of the System "
            "that was sampled. To start in explicit solvent, take ensemble.resample(1).positions[0], solvate it with "
            "Modeller.addSolvent and equilibrate, as examples/explicit_water.py does: the weights do not carry over "
            "to another System."
        )
    _check_same_molecule(context.getSystem(), positions, temperature)
    thermostat = bath_temperature(context, temperature)
    if not math.isclose(thermostat, temperature, rel_tol=1e-3):
        notify(
            f"The ensemble is at {temperature:g} K and the thermostat at {thermostat:g} K, so equilibrate first, "
            f"or seed from ensemble.reweight(temperature={thermostat:g})."
        )
    return context


def _check_same_molecule(system: openmm.System, positions: np.ndarray, temperature: float) -> None:
    """Another force field or a few restraints leave most bonds near their lengths. Another order of atoms does not."""
    bonds: list[Any] = [(*system.getConstraintParameters(index), None) for index in range(system.getNumConstraints())]
    for force in system.getForces():
        if isinstance(force, openmm.HarmonicBondForce):
            bonds += [force.getBondParameters(index) for index in range(force.getNumBonds())]
    kt, stretched = thermal_energy(temperature)._value, 0
    for i, j, length, stiffness in bonds:
        excess = math.dist(positions[i], positions[j]) - length._value
        stretched += excess > 0.4 * length._value and (stiffness is None or stiffness._value * excess**2 > 100 * kt)
    if stretched > max(1, len(bonds) / 4):
        raise FalconError(
            f"{stretched} of the simulation's {len(bonds)} bonds would be broken, so it is of another molecule, or "
            "has its atoms in another order. Seed a simulation of the System that was sampled."
        )


def _start(context: openmm.Context, positions: np.ndarray, temperature: float, rng: np.random.Generator) -> None:
    integrator = current_integrator(context)
    context.setPositions(positions.astype(np.float64))
    context.applyConstraints(integrator.getConstraintTolerance())
    context.computeVirtualSites()
    context.setVelocitiesToTemperature(temperature, int(rng.integers(1, 2**31)))
    if type(integrator) in _LEAPFROGS:
        _fit_velocities_to_step(context, integrator.getStepSize().value_in_unit(unit.picosecond))


def _fit_velocities_to_step(context: openmm.Context, step: float) -> None:
    """In equilibrium, a leapfrog integrator's mode of frequency ω has the mean square velocity (1 − ω²Δt²/4) kT/m.

    Maxwell's velocities would heat the fast modes, so v becomes (1 − Δt² M⁻¹H / 8) v, with H v from two forces.
    """
    system = context.getSystem()
    masses = np.array([system.getParticleMass(i).value_in_unit(unit.dalton) for i in range(system.getNumParticles())])
    state = context.getState(getPositions=True, getVelocities=True, getForces=True)
    positions, velocities = state.getPositions(asNumpy=True)._value, state.getVelocities(asNumpy=True)._value
    context.setPositions(positions + velocities * step / 2)
    context.computeVirtualSites()
    change = context.getState(getForces=True).getForces(asNumpy=True)._value - state.getForces(asNumpy=True)._value
    context.setPositions(positions)
    context.setVelocities(velocities + step / 4 * change / np.where(masses > 0, masses, np.inf)[:, None])
    context.applyVelocityConstraints(context.getIntegrator().getConstraintTolerance())
