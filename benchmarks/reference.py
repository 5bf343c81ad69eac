"""An equilibrium run by OpenMM alone, to check the sampler against. It imports nothing from openmmfalcon.

Langevin dynamics at 1 fs alternates with Metropolis jumps of rigid torsions. Flexible rings and inverting amines
cannot be reached that way, so molecules that have them also exchange temperatures.
"""

import copy
import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import openmm
from openmm import app, unit
from reference_molecule import Molecule, State

GAS_CONSTANT = unit.MOLAR_GAS_CONSTANT_R.value_in_unit(unit.kilojoule_per_mole / unit.kelvin)
_TIME_STEP = 0.001  # ps
_FRICTION = 10.0  # per ps, so that the energy is new at almost every cycle
_STEPS_PER_CYCLE = 100
_JUMPS_PER_ROTOR = 4
_BURN_IN = 0.15
_BLOCKS = 20
_FEWEST_FRAMES = 10 * _BLOCKS
FEWEST_TRANSITIONS = 40
_FEWEST_ROUND_TRIPS = 10
_LARGEST_STUCK_ERROR = 0.1
_CORE_MARGIN = 15  # degrees past a state's edge before a crossing counts


@dataclass
class Walker:
    """`phase` (2, N, 3) holds positions and velocities."""

    label: int
    phase: np.ndarray
    energy: float


class Dynamics:
    """Moves that keep the Boltzmann distribution within the start's isomer, on one Context and one core."""

    def __init__(self, system: openmm.System, structure: app.PDBFile, seed: int) -> None:
        system = copy.deepcopy(system)
        for index in reversed(range(system.getNumForces())):
            if isinstance(system.getForce(index), openmm.CMMotionRemover):
                system.removeForce(index)
        self._random = np.random.default_rng(seed)
        contexts = [
            self._new_context(system, structure, platform, properties)
            for platform, properties in (("Reference", {}), ("CPU", {"Threads": "1"}))
        ]
        self._context = min(contexts, key=step_time)
        openmm.LocalEnergyMinimizer.minimize(self._context)
        self.start = self._read()
        elements = [
            None if system.isVirtualSite(atom.index) else atom.element.symbol for atom in structure.topology.atoms()
        ]
        self.molecule = Molecule(elements, self.start[0][0])

    def run(self, walker: Walker, temperature: float) -> None:
        """A stretch of dynamics. One that ends in another isomer is undone and reversed, as at a wall."""
        self._place(walker.phase[0])
        self._context.setVelocities(walker.phase[1])
        integrator = self._context.getIntegrator()
        integrator.setTemperature(temperature)
        integrator.step(_STEPS_PER_CYCLE)
        phase, energy = self._read()
        if self.molecule.is_same_isomer(phase[0]):
            walker.phase, walker.energy = phase, energy
        else:
            walker.phase = np.stack([walker.phase[0], -walker.phase[1]])

    def jump(self, walker: Walker, temperature: float) -> None:
        """Try to turn one or two rotors. Velocities turn along, since redrawing them often biases the integrator."""
        rotors, phase = self.molecule.rotors, walker.phase.copy()
        for _ in range(1 if self._random.random() < 0.7 else 2):
            rotor = rotors[self._random.integers(len(rotors))]
            # Half of the turns are by a multiple of 60°, which tends to land in another well.
            sixths = self._random.integers(1, 6) if self._random.random() < 0.5 else 6 * self._random.random()
            pivot = phase[0, rotor.pivot].copy()
            rotation = rotation_matrix(pivot - phase[0, rotor.anchor], sixths * math.pi / 3)
            phase[0] -= pivot
            phase[:, rotor.moved] = phase[:, rotor.moved] @ rotation
        self._place(phase[0])
        energy = potential_energy(self._context.getState(getEnergy=True))
        if self._accepts((walker.energy - energy) / (GAS_CONSTANT * temperature)):
            walker.phase, walker.energy = phase, energy

    def exchange(self, walkers: list[Walker], temperatures: np.ndarray, first: int) -> None:
        """Try to swap each of the walkers `first`, `first` + 2, … with the next hotter one."""
        for i in range(first, len(walkers) - 1, 2):
            cold, hot = walkers[i : i + 2]
            if self._accepts(
                (cold.energy - hot.energy) * (1 / temperatures[i] - 1 / temperatures[i + 1]) / GAS_CONSTANT
            ):
                scale = math.sqrt(temperatures[i + 1] / temperatures[i])
                cold.phase[1] *= scale
                hot.phase[1] /= scale
                walkers[i : i + 2] = hot, cold

    def _place(self, positions: np.ndarray) -> None:
        self._context.setPositions(positions)
        self._context.computeVirtualSites()

    def _accepts(self, log_ratio: float) -> bool:
        return -self._random.exponential() < log_ratio

    def _new_context(
        self, system: openmm.System, structure: app.PDBFile, platform: str, properties: dict[str, str]
    ) -> openmm.Context:
        integrator = openmm.LangevinMiddleIntegrator(300, _FRICTION, _TIME_STEP)
        integrator.setRandomNumberSeed(int(self._random.integers(1, 2**31)))
        context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName(platform), properties)
        context.setPositions(structure.positions)
        return context

    def _read(self) -> tuple[np.ndarray, float]:
        state = self._context.getState(getPositions=True, getVelocities=True, getEnergy=True)
        vectors = state.getPositions(asNumpy=True), state.getVelocities(asNumpy=True)
        return np.stack([each.value_in_unit(each.unit) for each in vectors]), potential_energy(state)


def potential_energy(state: openmm.State) -> float:
    return state.getPotentialEnergy().value_in_unit(unit.kilojoule_per_mole)


def step_time(context: openmm.Context) -> float:
    """The processor time of a few force evaluations, which leave the Context as it is."""
    context.getState(getForces=True)
    started = time.process_time()
    for _ in range(30):
        context.getState(getForces=True)
    return time.process_time() - started


def rotation_matrix(axis: np.ndarray, angle: float) -> np.ndarray:
    x, y, z = axis / math.sqrt(axis @ axis)
    cross = np.array([[0, z, -y], [-z, 0, x], [y, -x, 0]])
    return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


def _ladder(molecule: Molecule, temperature: float, particles: int) -> np.ndarray:
    """Temperatures at which neighbours swap about a third of the time."""
    if molecule.largest_flexible_ring >= 6:
        hottest = 1200.0  # a chair flips over some 45 kJ/mol
    elif molecule.largest_flexible_ring or molecule.amines:
        hottest = 600.0
    else:
        hottest = temperature
    hottest = max(hottest, temperature)
    return np.geomspace(temperature, hottest, 1 + math.ceil(math.log(hottest / temperature) * math.sqrt(particles)))


def mean_and_error(series: np.ndarray) -> list[float]:
    """The error is the larger of those from short and long blocks."""
    errors = [
        np.std([block.mean() for block in np.array_split(series, blocks)], ddof=1) / math.sqrt(blocks)
        for blocks in (_BLOCKS, _BLOCKS // 2)
    ]
    return [float(series.mean()), float(max(errors))]


def count_transitions(state: State, frames: np.ndarray) -> int:
    """Passages between well inside the state and well outside it."""
    inside = state.holds(frames, -_CORE_MARGIN)
    return int(np.diff(inside[inside | ~state.holds(frames, _CORE_MARGIN)]).sum())


def _summarise(state: State, frames: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Transitions are counted walker by walker, because swapping two stuck walkers is not one."""
    transitions = sum(count_transitions(state, frames[labels == label]) for label in np.unique(labels))
    population, error = mean_and_error(state.holds(frames))
    # No two-state process with this many transitions does better, whatever the blocks happen to say.
    error = max(error, 2 * population * (1 - population) / math.sqrt(max(transitions, 1)))
    return asdict(state) | {"population": [population, error], "transitions": transitions}


def run_reference(
    system: openmm.System,
    structure: app.PDBFile,
    temperature: float,
    seconds: float,
    *,
    seed: int = 0,
    states: list[State] | None = None,
) -> dict[str, Any]:
    """The mean energy in kJ/mol and the states' populations, as [value, standard error], after `seconds` of one core.

    The states default to sectors of every rotor, ring torsion and amine. The run as a whole and each state say whether
    they are `converged`; a figure that is not must not be trusted.
    """
    dynamics = Dynamics(system, structure, seed)
    molecule = dynamics.molecule
    temperatures = _ladder(molecule, temperature, system.getNumParticles())
    walkers = [Walker(label, dynamics.start[0].copy(), dynamics.start[1]) for label in range(len(temperatures))]
    history: list[tuple[np.ndarray, float, int]] = []
    been_hottest: set[int] = set()
    round_trips = 0
    deadline = time.process_time() + seconds
    while time.process_time() < deadline or len(history) < 2 * _BLOCKS:
        for rung, walker in enumerate(walkers):
            dynamics.run(walker, temperatures[rung])
            for _ in range(len(molecule.rotors) * _JUMPS_PER_ROTOR if rung == 0 else len(molecule.rotors) // 2):
                dynamics.jump(walker, temperatures[rung])
        coldest = walkers[0]
        history.append((coldest.phase[0], coldest.energy, coldest.label))
        round_trips += coldest.label in been_hottest
        been_hottest = been_hottest - {coldest.label} | {walkers[-1].label}
        dynamics.exchange(walkers, temperatures, len(history) % 2)

    frames, energies, labels = map(np.array, zip(*history[int(_BURN_IN * len(history)) :], strict=True))
    summaries = [_summarise(state, frames, labels) for state in (molecule.states if states is None else states)]
    # Every other average depends on a well-populated state, so one that hardly ever changes spoils them all.
    stuck = any(
        each["transitions"] < _FEWEST_ROUND_TRIPS and each["population"][1] > _LARGEST_STUCK_ERROR for each in summaries
    )
    converged = len(frames) >= _FEWEST_FRAMES and round_trips >= _FEWEST_ROUND_TRIPS and not stuck
    return {
        "temperatures": temperatures.tolist(),
        "picoseconds": len(history) * _STEPS_PER_CYCLE * _TIME_STEP,
        "round_trips": round_trips,
        "converged": converged,
        "mean_energy": mean_and_error(energies),
        "states": [each | {"converged": converged and each["transitions"] >= FEWEST_TRANSITIONS} for each in summaries],
    }
