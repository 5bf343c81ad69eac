"""Forces that act between all pairs of particles, as stages."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import openmm

from openmmfalcon.energy.expression import Node
from openmmfalcon.energy.geometry import distance
from openmmfalcon.energy.stage import Scope, Stage, parameter_names, plain, read_terms

COULOMB = 138.93545764438198  # 1/(4πε₀) in kJ nm/(mol e²)
_LENNARD_JONES = "4*epsilon*x*(x - 1); x = (sigma/r)^6"


def nonbonded(force: openmm.NonbondedForce, scope: Scope) -> None:
    if not force.getIncludeDirectSpace():
        return
    count = force.getNumParticles()
    particles = read_terms(force.getParticleParameters, count, 3)
    exceptions = read_terms(force.getExceptionParameters, force.getNumExceptions(), 5)
    for values, kind in ((particles, "Particle"), (exceptions[2:], "Exception")):
        for offset in range(getattr(force, f"getNum{kind}ParameterOffsets")()):
            name, index, *scales = getattr(force, f"get{kind}ParameterOffset")(offset)
            values[:, index] += scope.parameters[name] * np.array([plain(scale) for scale in scales])

    charge, sigma, epsilon = particles
    i, j = all_pairs(count, exceptions[:2].astype(int))
    stage, r = pair_stage(scope, i, j)
    mixed = {"r": r, "sigma": (sigma[i] + sigma[j]) / 2, "epsilon": np.sqrt(epsilon[i] * epsilon[j])}
    potential = 1 / r
    if (cutoff := cutoff_of(force)) is not None:
        dielectric = force.getReactionFieldDielectric()
        potential += ((dielectric - 1) * (r / cutoff) ** 2 - 3 * dielectric) / (cutoff * (2 * dielectric + 1))
    energy = _switched(force, r, stage.parse(_LENNARD_JONES, mixed)) + potential * (COULOMB * charge[i] * charge[j])
    stage.add_energy(cut_off(force, r, energy))

    i, j, charges, sigma, epsilon = exceptions[:, (exceptions[2] != 0) | (exceptions[4] != 0)]
    stage, r = pair_stage(scope, i, j)
    stage.add_energy(stage.parse(_LENNARD_JONES, {"r": r, "sigma": sigma, "epsilon": epsilon}) + COULOMB / r * charges)


def custom_nonbonded(force: openmm.CustomNonbondedForce, scope: Scope) -> None:
    count = force.getNumParticles()
    values = per_particle(force)
    constants = Stage(scope, count)
    for name, text in map(force.getComputedValueParameters, range(force.getNumComputedValues())):
        values[name] = np.broadcast_to(constants.parse(text, values).data, count)
    pairs = all_pairs(count, exclusions(force))
    if force.getNumInteractionGroups():
        groups = map(force.getInteractionGroupParameters, range(force.getNumInteractionGroups()))
        pairs = np.hstack([_across(pairs, *group) for group in groups])
    stage, r = pair_stage(scope, *pairs)
    energy = stage.parse(force.getEnergyFunction(), {"r": r, **of_pair(values, *pairs)})
    stage.add_energy(cut_off(force, r, _switched(force, r, energy)))


def hydrogen_bonds(force: openmm.CustomHbondForce, scope: Scope) -> None:
    allowed = np.ones((force.getNumDonors(), force.getNumAcceptors()), dtype=bool)
    allowed[tuple(exclusions(force))] = False
    stage = scope.stage(int(allowed.sum()))
    variables: dict[str, Any] = {}
    for kind, prefix, count, chosen in zip(("Donor", "Acceptor"), "da", allowed.shape, allowed.nonzero(), strict=True):
        names = parameter_names(force, f"Per{kind}")
        columns = read_terms(getattr(force, f"get{kind}Parameters"), count, 3 + len(names))[:, chosen]
        variables |= zip(names, columns[3:], strict=True)
        # A particle numbered -1 is absent, and an expression that uses it is an error.
        variables |= {f"{prefix}{k + 1}": stage.point(columns[k]) for k in range(3) if (columns[k] >= 0).all()}
    r = stage.parse("distance(d1, a1)", variables)
    stage.add_energy(cut_off(force, r, stage.parse(force.getEnergyFunction(), variables)))


def all_pairs(count: int, excluded: np.ndarray | None = None) -> np.ndarray:
    """(2, pairs): every i < j but the (2, n) excluded ones."""
    allowed = np.triu(np.ones((count, count), dtype=bool), 1)
    if excluded is not None:
        allowed[excluded.min(0), excluded.max(0)] = False
    return np.array(allowed.nonzero())


def exclusions(force: openmm.Force) -> np.ndarray:
    return read_terms(force.getExclusionParticles, force.getNumExclusions(), 2).astype(int)


def per_particle(force: openmm.Force) -> dict[str, np.ndarray]:
    names = parameter_names(force, "PerParticle")
    return dict(zip(names, read_terms(force.getParticleParameters, force.getNumParticles(), len(names)), strict=True))


def of_pair(values: Mapping[str, np.ndarray], i: np.ndarray, j: np.ndarray) -> dict[str, np.ndarray]:
    """Per-particle values under the names that pair expressions use, such as `charge1` and `charge2`."""
    return {name + suffix: value[index] for name, value in values.items() for suffix, index in (("1", i), ("2", j))}


def pair_stage(scope: Scope, i: np.ndarray, j: np.ndarray) -> tuple[Stage, Node]:
    """A stage over these pairs, and their distance."""
    stage = scope.stage(len(i))
    return stage, distance(stage.point(i), stage.point(j))


def cutoff_of(force: openmm.Force) -> float | None:
    return None if force.getNonbondedMethod() == force.NoCutoff else plain(force.getCutoffDistance())


def cut_off(force: openmm.Force, r: Node, value: Node) -> Node:
    cutoff = cutoff_of(force)
    return value if cutoff is None else (r * r - cutoff**2).apply("if_nonnegative", 0.0, value)


def _switched(force: openmm.Force, r: Node, energy: Node) -> Node:
    cutoff = cutoff_of(force)
    if cutoff is None or not force.getUseSwitchingFunction():
        return energy
    start = plain(force.getSwitchingDistance())
    t = ((r - start) / (cutoff - start)).apply("max", 0.0)
    return energy * (1 + t**3 * (t * (15 - 6 * t) - 10))


def _across(pairs: np.ndarray, first: Sequence[int], second: Sequence[int]) -> np.ndarray:
    """The pairs with a particle in each set, once each, with that of the first set first."""
    in_first, in_second = np.isin(pairs, list(first)), np.isin(pairs, list(second))
    forwards = in_first[0] & in_second[1]
    return np.hstack([pairs[:, forwards], pairs[::-1, in_first[1] & in_second[0] & ~forwards]])
