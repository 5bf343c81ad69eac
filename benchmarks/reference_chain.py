"""An exact Markov chain for a peptide without constraints, by OpenMM alone. It imports nothing from openmmfalcon.

Hybrid Monte Carlo alternates with stretches of backbone jumps. Both run on a cheap stand-in for the System and end in
a Metropolis test against the System itself, so neither the stand-in nor the time step biases anything. The chain's
density is exp(−U / kT) · 4^(residues with φ > 0), which makes the rare basin common.
"""

import copy
import math

import numpy as np
import openmm
from openmm import app
from reference import GAS_CONSTANT, potential_energy, rotation_matrix, step_time
from reference_molecule import Molecule, dihedrals
from scipy import ndimage, optimize

LEFT_HANDED = (0, 132)  # degrees of φ
_LIFT = 4.0
_TIME_STEP = 0.0016  # ps
_STEPS = (20, 50)
_HYDROGEN_MASS, _HEAVY_MASS = 4.0, 10.0  # so that all bonds vibrate about equally fast
_STRETCHES = 3
_JUMPS_PER_RESIDUE = 2
_PLANE_TURNS = 0.15
_BINS = 36
_BIN = 360 / _BINS
_FITTED_FRAMES = 128
_OBC_OFFSET = 0.009  # nm


class Backbone:
    """`quads` (2R, 4) holds φ₁, ψ₁, φ₂, … of the R amino acids. A free end's torsion runs to a hydrogen or an oxygen.

    `is_proper` (2R,) leaves those out, and `proper_phi` indexes the φ among the rest.
    """

    def __init__(self, topology: app.Topology) -> None:
        residues = [{atom.name: atom.index for atom in residue.atoms()} for residue in topology.residues()]
        quads, proper = [], []
        for before, own, after in zip([{}, *residues], residues, [*residues[1:], {}], strict=False):
            if {"N", "CA", "C"} <= own.keys():
                core = own["N"], own["CA"], own["C"]
                quads += [(before["C"] if before else own["H2"], *core), (*core, after.get("N", own["O"]))]
                proper += [bool(before), bool(after)]
        self.quads, self.is_proper = np.array(quads), np.array(proper)
        self.proper_phi = 2 * np.flatnonzero(self.is_proper[::2])

    def log_lift(self, angles: np.ndarray) -> np.ndarray:
        """The logarithm of the chain's bias, of angles (..., 2R) in degrees."""
        return math.log(_LIFT) * (angles[..., self.proper_phi] % 360 < LEFT_HANDED[1]).sum(-1)


class StandIn:
    """The System with a `CustomGBForce` of `implicit/obc*.xml` replaced by `GBSAOBCForce`, at a third of the cost."""

    def __init__(self, system: openmm.System, elements: list[str]) -> None:
        system = copy.deepcopy(system)
        self._solvent = None
        for index, force in reversed(list(enumerate(system.getForces()))):
            if isinstance(force, openmm.CustomGBForce):
                self._original = np.array([force.getParticleParameters(atom) for atom in range(len(elements))])
                self._solvent = openmm.GBSAOBCForce()
                self._solvent.setNonbondedMethod(force.getNonbondedMethod())
                self._solvent.setCutoffDistance(force.getCutoffDistance())
                for charge, radius, scaled in self._original:
                    self._solvent.addParticle(charge, radius + _OBC_OFFSET, scaled / radius)
                system.addForce(self._solvent)
            if isinstance(force, openmm.CustomGBForce | openmm.CMMotionRemover):
                system.removeForce(index)
        self.is_exact = self._solvent is None
        self._kinds = np.unique(elements, return_inverse=True)[1]
        self.masses = np.where(np.array(elements) == "H", _HYDROGEN_MASS, _HEAVY_MASS)[:, None]
        for atom, mass in enumerate(self.masses[:, 0]):
            system.setParticleMass(atom, mass)
        self.context = _new_context(system, "Reference")

    def fit(self, frames: np.ndarray, energies: np.ndarray) -> None:
        """Tune each element's radius and screening to the true energies of `frames`."""

        def residuals(changes: np.ndarray) -> np.ndarray:
            factors = np.exp(changes.reshape(2, -1)[:, self._kinds].T)
            for atom, (charge, radius, scaled, size, screen) in enumerate(np.hstack([self._original, factors])):
                self._solvent.setParticleParameters(atom, charge, size * radius + _OBC_OFFSET, screen * scaled / radius)
            self._solvent.updateParametersInContext(self.context)
            errors = np.array([_energy_at(self.context, frame) for frame in frames]) - energies
            return np.append(errors - errors.mean(), 10 * changes)

        if not self.is_exact:
            residuals(optimize.least_squares(residuals, np.zeros(2 * self._kinds.max() + 2), max_nfev=4).x)


class Chain:
    """`positions` (N, 3) in nm and their true `energy` in kJ/mol."""

    def __init__(
        self,
        system: openmm.System,
        topology: app.Topology,
        positions: np.ndarray,
        temperature: float,
        seed: int | tuple[int, int],
    ) -> None:
        if system.getNumConstraints():
            raise ValueError("the peptide reference needs a System without constraints")
        self._kt = GAS_CONSTANT * temperature
        self._random = np.random.default_rng(seed)
        elements = [atom.element.symbol for atom in topology.atoms()]
        self._backbone = Backbone(topology)
        self._molecule = Molecule(elements, positions)
        by_bond = {frozenset((rotor.anchor, rotor.pivot)): rotor for rotor in self._molecule.rotors}
        self._rotors = [by_bond[frozenset(quad[1:3])] for quad in self._backbone.quads]
        self._residues = len(self._rotors) // 2
        self._stand_in = StandIn(system, elements)
        contexts = [_new_context(system, platform) for platform in ("Reference", "CPU")]
        for context in contexts:
            context.setPositions(positions)
        self._context = min(contexts, key=step_time)
        self.positions, self.energy = positions, _energy_at(self._context, positions)
        self._angles = dihedrals(positions, self._backbone.quads)
        self._cheap_energy = _energy_at(self._stand_in.context, positions)
        self._set_tables(np.ones((self._residues, _BINS, _BINS)))

    def adapt(self, frames: np.ndarray, energies: np.ndarray) -> None:
        """Fit the stand-in and the jumps' targets to earlier frames, which changes the chain's speed only."""
        chosen = np.linspace(0, len(frames) - 1, _FITTED_FRAMES).astype(int)
        self._stand_in.fit(frames[chosen].astype(float), energies[chosen])
        self._cheap_energy = _energy_at(self._stand_in.context, self.positions)
        pairs = dihedrals(frames, self._backbone.quads).reshape(len(frames), -1, 2).swapaxes(0, 1) % 360
        counts = np.array([np.histogram2d(*each.T, bins=_BINS, range=[(0, 360)] * 2)[0] for each in pairs])
        own = ndimage.gaussian_filter(counts, (0, 0.6, 0.6), mode="wrap")
        pooled = own.mean(axis=0)
        # Other residues, mirror images and a uniform share lead to the basins that a residue has not seen yet.
        self._set_tables(own + 0.15 * pooled + 0.08 * pooled[::-1, ::-1] + 0.08 * pooled.mean())

    def advance(self) -> None:
        self._hybrid_move()
        for _ in range(_STRETCHES):
            self._jump_stretch()

    def _set_tables(self, tables: np.ndarray) -> None:
        self._log_tables = np.log(tables)
        self._cumulative = tables.reshape(len(tables), -1).cumsum(axis=1)

    def _hybrid_move(self) -> None:
        context, masses = self._stand_in.context, self._stand_in.masses
        velocities = self._random.standard_normal(self.positions.shape) * np.sqrt(self._kt / masses)
        context.setPositions(self.positions)
        forces = context.getState(getForces=True).getForces(asNumpy=True)
        # OpenMM's leapfrog keeps velocities half a step behind, and reports the kinetic energy on the step.
        context.setVelocities(velocities - _TIME_STEP / 2 * forces.value_in_unit(forces.unit) / masses)
        context.getIntegrator().step(int(self._random.integers(*_STEPS)))
        state = context.getState(getPositions=True, getEnergy=True)
        positions, kinetic = state.getPositions(asNumpy=True), state.getKineticEnergy()
        positions = positions.value_in_unit(positions.unit)
        heating = kinetic.value_in_unit(kinetic.unit) - (masses * velocities**2).sum() / 2
        angles = dihedrals(positions, self._backbone.quads)
        log_ratio = self._backbone.log_lift(angles) - self._backbone.log_lift(self._angles) - heating / self._kt
        if self._molecule.is_same_isomer(positions):
            self._settle(positions - positions.mean(axis=0), angles, potential_energy(state), log_ratio)

    def _jump_stretch(self) -> None:
        """Jumps chosen at random are reversible as a whole on the stand-in, so one test corrects them all."""
        positions, angles, energy = self.positions, self._angles, self._cheap_energy
        for _ in range(_JUMPS_PER_RESIDUE * self._residues):
            turns, log_ratio = self._propose(angles)
            new_positions, new_angles = positions.copy(), angles.copy()
            for torsion, degrees in turns:
                rotor = self._rotors[torsion]
                new_positions -= new_positions[rotor.pivot].copy()
                rotation = rotation_matrix(-new_positions[rotor.anchor], math.radians(degrees))
                new_positions[rotor.moved] = new_positions[rotor.moved] @ rotation
                new_angles[torsion] += degrees
            new_energy = _energy_at(self._stand_in.context, new_positions)
            log_ratio += self._backbone.log_lift(new_angles) - self._backbone.log_lift(angles)
            if self._accepts(log_ratio + (energy - new_energy) / self._kt):
                positions, angles, energy = new_positions, new_angles, new_energy
        if positions is not self.positions:
            self._settle(positions, angles, energy, (energy - self._cheap_energy) / self._kt)

    def _propose(self, angles: np.ndarray) -> tuple[list[tuple[int, float]], float]:
        """Pairs of a torsion and its turn in degrees, and ln(q(back) / q(forth))."""
        kind, place, cell, first, second = self._random.random(5)
        if kind < _PLANE_TURNS and self._residues > 1:
            # Turning a peptide plane leaves a folded chain's ends roughly where they were.
            psi = 2 * int(place * (self._residues - 1)) + 1
            turn = 180 + 40 * self._random.standard_normal() if first < 0.5 else 30 * self._random.standard_normal()
            return [(psi, turn), (psi + 1, -turn + 15 * self._random.standard_normal())], 0.0
        residue = int(place * self._residues)
        cumulative, log_table = self._cumulative[residue], self._log_tables[residue]
        row, column = divmod(int(cumulative.searchsorted(cell * cumulative[-1])), _BINS)
        phi, psi = angles[2 * residue : 2 * residue + 2]
        turns = [(2 * residue, (row + first) * _BIN - phi), (2 * residue + 1, (column + second) * _BIN - psi)]
        return turns, log_table[int(phi // _BIN) % _BINS, int(psi // _BIN) % _BINS] - log_table[row, column]

    def _settle(self, positions: np.ndarray, angles: np.ndarray, cheap: float, log_ratio: float) -> None:
        """The Metropolis test on the true energy; `log_ratio` holds every other term."""
        energy = cheap if self._stand_in.is_exact else _energy_at(self._context, positions)
        if self._accepts(log_ratio + (self.energy - energy) / self._kt):
            self.positions, self._angles, self.energy, self._cheap_energy = positions, angles, energy, cheap

    def _accepts(self, log_ratio: float) -> bool:
        return -self._random.exponential() < log_ratio


def _new_context(system: openmm.System, platform: str) -> openmm.Context:
    properties = {"Threads": "1"} if platform == "CPU" else {}
    integrator = openmm.VerletIntegrator(_TIME_STEP)
    return openmm.Context(system, integrator, openmm.Platform.getPlatformByName(platform), properties)


def _energy_at(context: openmm.Context, positions: np.ndarray) -> float:
    context.setPositions(positions)
    return potential_energy(context.getState(getEnergy=True))
