"""The few energies that perception needs, from a plain Context."""

import copy
import math
import re
from collections.abc import Iterable

import numpy as np
import openmm
from openmm import unit

from openmmfalcon.energy.contexts import CPU_PLATFORM, FOREIGN_FORCES, autograd, make_context
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import geometry

# Left out of torsional barriers, so that a clash or a distance restraint is not mistaken for a π bond.
_NOT_TORSIONAL = re.compile("Nonbonded|GB|Amoeba|LCPO|HarmonicBond|CustomBond|Angle|Hbond|Centroid|RMSD")
_SHAKE = 0.004  # nm
_MAX_SHAKES = 4
_FORCE_TOLERANCE = 0.5  # kJ/mol/nm
MAX_ITERATIONS = 2000


class Potential:
    """The System's energy, by class of force."""

    def __init__(self, system: openmm.System, parameters: dict[str, float]) -> None:
        system = copy.deepcopy(system)
        self._classes = sorted({type(force).__name__ for force in system.getForces()})
        for force in system.getForces():
            force.setForceGroup(self._classes.index(type(force).__name__))
        self._context = make_context(system, parameters)

    def check_invariant(self, positions: np.ndarray, runs_code: bool) -> None:
        """Refuse a System whose energy changes when the molecule is moved or turned as a whole."""
        # A torsion through an exactly straight angle is undefined, and would change by rounding alone.
        positions = positions + np.random.default_rng(0).normal(scale=0.001, size=positions.shape)
        centred = positions - positions.mean(axis=0)
        for name in self._classes:
            # The user's own code may run in single precision, which a long translation would upset.
            distance, tolerance = (2, 0.05) if runs_code and name in FOREIGN_FORCES else (200, 1e-3)
            shift = distance * np.array([0.6, -0.5, 0.7])
            moves = [
                centred @ geometry.rotation(np.array([1.0, 2.0, 3.0]), 2.0) + shift,
                centred @ geometry.rotation(np.array([-3.0, 1.0, 1.0]), 4.0) - shift,
            ]
            energy, *moved = (self._energy(x, [name]) for x in (positions, *moves))
            if not math.isfinite(energy):
                raise FalconError(
                    f"The energy of the System's {name} is not finite at the start structure. "
                    "Check for atoms on top of each other, and for NaN among the force's parameters."
                )
            if not np.allclose(moved, energy, rtol=1e-6, atol=tolerance):
                raise FalconError(
                    f"The System's {name} depends on where the molecule is or how it is turned, as a position "
                    "restraint, a wall or an external field does. Remove that force, or restrain distances, angles "
                    "or torsions within the molecule instead."
                )

    def torsional_energy(self, positions: np.ndarray) -> float:
        """The energy, in kJ/mol, of the forces that can hold a π bond flat."""
        return self._energy(positions, [name for name in self._classes if not _NOT_TORSIONAL.search(name)])

    def _energy(self, positions: np.ndarray, names: Iterable[str]) -> float:
        self._context.setPositions(positions)
        self._context.computeVirtualSites()
        return energy_of(self._context, groups=sum(1 << self._classes.index(name) for name in set(names)))


@autograd()
def energy_of(context: openmm.Context, groups: int = -1) -> float:
    state = context.getState(getEnergy=True, groups=groups)
    return state.getPotentialEnergy().value_in_unit(unit.kilojoule_per_mole)


def positions_of(context: openmm.Context) -> np.ndarray:
    return np.array(context.getState(getPositions=True).getPositions(asNumpy=True).value_in_unit(unit.nanometer))


@autograd()
def minimise(
    system: openmm.System, parameters: dict[str, float], positions: np.ndarray, iterations: int = MAX_ITERATIONS
) -> np.ndarray:
    """A nearby local minimum with the constraints met and the virtual sites placed.

    A minimiser cannot leave a symmetric saddle, such as a planar amine. So the atoms are shaken before each descent,
    until that gains nothing. A descent takes at most `iterations` steps.
    """
    # Constraints become stiff springs, on which L-BFGS converges far sooner than on OpenMM's own penalty.
    flexible = copy.deepcopy(system)
    springs = openmm.HarmonicBondForce()
    while flexible.getNumConstraints():
        springs.addBond(*flexible.getConstraintParameters(0), 1e6)
        flexible.removeConstraint(0)
    flexible.addForce(springs)
    context = make_context(flexible, parameters, CPU_PLATFORM)
    rng = np.random.default_rng(0)
    lowest = math.inf
    for _ in range(_MAX_SHAKES):
        context.setPositions(positions + rng.normal(scale=_SHAKE, size=positions.shape))
        context.computeVirtualSites()
        openmm.LocalEnergyMinimizer.minimize(context, _FORCE_TOLERANCE, iterations)
        gain = lowest - energy_of(context)
        if gain > 0:
            positions, lowest = positions_of(context), energy_of(context)
        if not gain > 0.05:
            break
    bare = copy.deepcopy(system)
    while bare.getNumForces():  # Compiling them can take seconds.
        bare.removeForce(0)
    context = make_context(bare, {})
    context.setPositions(positions)
    context.applyConstraints(1e-12)
    context.computeVirtualSites()
    return positions_of(context)
