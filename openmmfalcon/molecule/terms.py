"""The bonded terms of a System, as rest lengths and rest angles whatever their functional form."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import openmm
from openmm import unit

from openmmfalcon.energy.contexts import make_context
from openmmfalcon.molecule.graph import Pair, pair

_LENGTH_GRID = np.geomspace(0.03, 3.0, 150)
_ANGLE_GRID = np.radians(np.linspace(30.5, 179.5, 75))


class Spring(NamedTuple):
    """The minimum of a two-body term, in nm, and its curvature there, which is infinite for a constraint."""

    length: float
    stiffness: float


@dataclass(frozen=True)
class BondedTerms:
    """What the System says about its own geometry.

    Attributes:
        springs: The stiffest term on each pair. Not all are bonds.
        angles: Rest angles by (i, centre, k), i < k.
        arms: The pairs that some angle term has for a side.
        torsions: The atoms of each torsion term, proper or improper.
        runs_code: Whether some force, such as a machine-learned one, may hold more that cannot be read.
    """

    springs: dict[Pair, Spring]
    angles: dict[tuple[int, int, int], float]
    arms: frozenset[Pair]
    torsions: frozenset[frozenset[int]]
    runs_code: bool


def read_terms(system: openmm.System, parameters: dict[str, float], runs_code: bool = False) -> BondedTerms:
    """Read the standard bonded forces, and scan the custom ones for their minima."""
    springs: dict[Pair, Spring] = {}
    angles: dict[tuple[int, int, int], float] = {}
    arms: set[Pair] = set()
    torsions: set[frozenset[int]] = set()
    for force in system.getForces():
        for atoms, rest, stiffness in _minima(force, parameters):
            if stiffness <= 0:
                continue
            if len(atoms) == 3:
                angles.setdefault((min(atoms[::2]), atoms[1], max(atoms[::2])), min(rest, math.pi))
            elif stiffness > springs.get(pair(*atoms), Spring(0, 0)).stiffness:
                springs[pair(*atoms)] = Spring(rest, stiffness)
        if isinstance(force, openmm.PeriodicTorsionForce | openmm.RBTorsionForce | openmm.CustomTorsionForce):
            torsions.update(frozenset(force.getTorsionParameters(n)[:4]) for n in range(force.getNumTorsions()))
        if isinstance(force, openmm.CustomCompoundBondForce) and force.getNumParticlesPerBond() in (3, 4):
            # AMOEBA keeps the angles of its trigonal centres here.
            for n in range(force.getNumBonds()):
                i, centre, k = force.getBondParameters(n)[0][:3]
                arms.update((pair(i, centre), pair(centre, k)))
    for n in range(system.getNumConstraints()):
        i, j, length = system.getConstraintParameters(n)
        springs[pair(i, j)] = Spring(length.value_in_unit(unit.nanometer), math.inf)
    arms.update(pair(end, centre) for i, centre, k in angles for end in (i, k))
    return BondedTerms(springs, angles, frozenset(arms), frozenset(torsions), runs_code)


def _minima(force: openmm.Force, parameters: dict[str, float]) -> Iterator[tuple[list[int], float, float]]:
    """The atoms, rest value and curvature of each bond or angle term in the force."""
    if isinstance(force, openmm.HarmonicBondForce | openmm.CustomBondForce):
        terms = [force.getBondParameters(n) for n in range(force.getNumBonds())]
    elif isinstance(force, openmm.HarmonicAngleForce | openmm.CustomAngleForce):
        terms = [force.getAngleParameters(n) for n in range(force.getNumAngles())]
    else:
        return
    if isinstance(force, openmm.HarmonicBondForce | openmm.HarmonicAngleForce):
        for *atoms, rest, stiffness in terms:
            # Getters return OpenMM's own units, and converting them again would take most of the time here.
            yield atoms, rest._value, stiffness._value
    elif terms:
        kinds = sorted({tuple(term[-1]) for term in terms})
        minima = dict(zip(kinds, _scan(force, kinds, parameters), strict=True))
        for *atoms, kind in terms:
            yield atoms, *minima[tuple(kind)]


def _scan(force: Any, kinds: list[tuple[float, ...]], parameters: dict[str, float]) -> list[tuple[float, float]]:
    """The stiffest minimum of a custom expression for each set of per-term parameters; curvature 0 if it has none.

    Every set gets particles of its own, so that one force evaluation gives dU/dq for all of them.
    """
    is_bond = isinstance(force, openmm.CustomBondForce)
    probe = type(force)(force.getEnergyFunction())
    for n in range(force.getNumGlobalParameters()):
        probe.addGlobalParameter(force.getGlobalParameterName(n), parameters[force.getGlobalParameterName(n)])
    if is_bond:
        for n in range(force.getNumPerBondParameters()):
            probe.addPerBondParameter(force.getPerBondParameterName(n))
    else:
        for n in range(force.getNumPerAngleParameters()):
            probe.addPerAngleParameter(force.getPerAngleParameterName(n))
    system = openmm.System()
    for kind in kinds:
        fixed, origin, moving = (system.addParticle(1.0) for _ in range(3))
        if is_bond:
            probe.addBond(origin, moving, kind)
        else:
            probe.addAngle(fixed, origin, moving, kind)
    system.addForce(probe)
    context = make_context(system, {})

    grid = _LENGTH_GRID if is_bond else _ANGLE_GRID
    slopes = np.empty((len(grid), len(kinds)))
    for row, q in enumerate(grid):
        place = (q, 0, 0) if is_bond else (math.cos(q), math.sin(q), 0)
        tangent = (1, 0, 0) if is_bond else (-math.sin(q), math.cos(q), 0)
        context.setPositions(np.tile([(1.0, 0, 0), (0, 0, 0), place], (len(kinds), 1)))
        slopes[row] = -context.getState(getForces=True).getForces(asNumpy=True)._value[2::3] @ tangent

    minima = []
    for slope in slopes.T:
        curvature = np.where((slope[:-1] < 0) & (slope[1:] > 0), np.diff(slope) / np.diff(grid), 0)
        best = int(curvature.argmax())
        if curvature[best] > 0:
            minima.append((float(grid[best] - slope[best] / curvature[best]), float(curvature[best])))
        elif not is_bond and slope[-1] < 0:
            minima.append((math.pi, float(slope[-1] / (grid[-1] - math.pi))))
        else:
            minima.append((0.0, 0.0))
    return minima
