"""Plain MD, metadynamics and replica exchange, by OpenMM alone, as a skilled user would set them up.

Hydrogens weigh 3 amu, which leaves the equilibrium as it is and allows 2 fs, or 4 fs with constraints. Each run
takes the faster of the Reference and CPU platforms, and goes on for `seconds` of one core.
"""

import copy
import itertools
import math
import random
import time
from collections.abc import Iterator

import numpy as np
import openmm
from openmm import app, unit
from reference import GAS_CONSTANT, step_time
from reference_molecule import State, dihedrals
from rival_problem import Problem, Result, free_energies
from scipy.special import logsumexp

_HYDROGEN_MASS = 3.0
_FRICTION = 1.0  # per ps
_PACE = 0.5  # ps between frames, hills and exchanges
_BURN_IN = 0.1
_HILL_WIDTH = 0.3  # rad
_HOTTEST = 800.0  # K


def plain(problem: Problem, seconds: float, seed: int) -> Result:
    simulation = _simulation(problem, _repartitioned(problem), seed)
    frames = []
    for _ in _for(seconds):
        simulation.integrator.step(_steps(problem))
        frames.append(_positions(simulation.context.getState(getPositions=True)))
    kept = _settled(frames)
    return {"values": free_energies(problem.inside(kept), np.zeros(len(kept)))}


def metadynamics(problem: Problem, seconds: float, seed: int) -> Result:
    """Well-tempered, with one bias on each state's own torsion, all at once. Frames are reweighted."""
    system, factor, count = _repartitioned(problem), problem.bias_factor, len(problem.states)
    turn = _steps(problem) // count
    biases = [
        app.Metadynamics(system, [_variable(state)], problem.temperature, factor, 0.15 * factor, turn)
        for state in problem.states
    ]
    simulation = _simulation(problem, system, seed)
    frames, surfaces = [], []
    for _ in _for(seconds):
        surfaces.append([bias.getFreeEnergy()._value for bias in biases])
        for bias in biases:
            bias.step(simulation, turn)
        frames.append(_positions(simulation.context.getState(getPositions=True)))
    kept = _settled(frames)
    angles = np.radians(dihedrals(kept, np.array([state.atoms for state in problem.states])))
    log_weights = _unbiasing(angles, _settled(surfaces) / problem.kt, factor)
    return {"values": free_energies(problem.inside(kept), log_weights)}


def _unbiasing(angles: np.ndarray, surfaces: np.ndarray, factor: float) -> np.ndarray:
    """V(s, t) − c(t) in kT (Tiwary and Parrinello, 2015), from angles (F, k) and their free energies (F, k, grid)."""
    grid = np.linspace(-math.pi, math.pi, surfaces.shape[2])
    felt = [
        [np.interp(angle, grid, surface) for angle, surface in zip(*frame, strict=True)]
        for frame in zip(angles, surfaces, strict=True)
    ]
    offsets = logsumexp(-surfaces[..., 1:], 2) - logsumexp(-surfaces[..., 1:] / factor, 2)
    return ((1 / factor - 1) * np.array(felt) - offsets).sum(1)


def replica_exchange(problem: Problem, seconds: float, seed: int) -> Result:
    """Temperatures up to 800 K, at which neighbours swap about a third of the time. MBAR uses them all."""
    from pymbar import MBAR

    random.seed(seed)  # OpenMM's exchanges use the global generator
    system = _repartitioned(problem)
    heat_capacity = (3 * system.getNumParticles() - system.getNumConstraints() - 6) / 2
    count = 1 + math.ceil(math.log(_HOTTEST / problem.temperature) * math.sqrt(heat_capacity) / 1.4)
    temperatures = np.geomspace(problem.temperature, _HOTTEST, count)
    ladder = [{"temperature": temperature * unit.kelvin} for temperature in temperatures]
    sampler = app.ReplicaExchangeSampler(ladder, _simulation(problem, system, seed), _steps(problem))
    frames, energies = [], []
    for _ in _for(seconds):
        sampler.simulate(1)
        frames.append([_positions(state) for state in sampler.replicaConformation])
        energies.append([each[0].value_in_unit(unit.kilojoule_per_mole) for each in sampler.replicaStateEnergy])
    kept = _settled(energies)
    reduced = np.outer(1 / (GAS_CONSTANT * temperatures), (kept - kept.mean()).ravel())
    log_weights = MBAR(reduced, [len(kept)] * count, solver_protocol="robust").Log_W_nk[:, 0]
    inside = problem.inside(np.concatenate(_settled(frames)))
    return {"values": free_energies(inside, log_weights)}


def _for(seconds: float) -> Iterator[int]:
    deadline = time.process_time() + seconds
    return itertools.takewhile(lambda _: time.process_time() < deadline, itertools.count())


def _settled(history: list) -> np.ndarray:
    return np.array(history[int(_BURN_IN * len(history)) :])


def _time_step(problem: Problem) -> float:
    return 0.004 if problem.system.getNumConstraints() else 0.002


def _steps(problem: Problem) -> int:
    return round(_PACE / _time_step(problem))


def _positions(state: openmm.State) -> np.ndarray:
    return state.getPositions(asNumpy=True)._value


def _repartitioned(problem: Problem) -> openmm.System:
    system = copy.deepcopy(problem.system)
    for bond in problem.topology.bonds():
        light, heavy = sorted(bond, key=lambda atom: atom.element.mass)
        if light.element == app.element.hydrogen:
            moved = _HYDROGEN_MASS * unit.dalton - system.getParticleMass(light.index)
            system.setParticleMass(light.index, _HYDROGEN_MASS)
            system.setParticleMass(heavy.index, system.getParticleMass(heavy.index) - moved)
    return system


def _variable(state: State) -> app.BiasVariable:
    force = openmm.CustomTorsionForce("theta")
    force.addTorsion(*state.atoms)
    return app.BiasVariable(force, -math.pi, math.pi, _HILL_WIDTH, periodic=True)


def _simulation(problem: Problem, system: openmm.System, seed: int) -> app.Simulation:
    def on(platform: str) -> app.Simulation:
        integrator = openmm.LangevinMiddleIntegrator(problem.temperature, _FRICTION, _time_step(problem))
        integrator.setRandomNumberSeed(seed + 1)  # zero would mean unseeded
        simulation = app.Simulation(problem.topology, system, integrator, openmm.Platform.getPlatformByName(platform))
        simulation.context.setPositions(problem.positions)
        return simulation

    simulation = min(map(on, ("Reference", "CPU")), key=lambda each: step_time(each.context))
    simulation.context.setVelocitiesToTemperature(problem.temperature, seed + 1)
    return simulation
