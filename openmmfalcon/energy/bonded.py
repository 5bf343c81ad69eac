"""Forces that list their terms, as stages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openmm

from openmmfalcon.energy.expression import Node
from openmmfalcon.energy.geometry import angle, dihedral, distance
from openmmfalcon.energy.stage import Scope, Stage, parameter_names, plain, read_terms
from openmmfalcon.energy.tables import spline, spline_table

# For each kind of term: its number of particles, and the name and formula of what they measure.
_KINDS: dict[str, tuple[int, str, Callable[..., Node]]] = {
    "Bond": (2, "r", distance),
    "Angle": (3, "theta", angle),
    "Torsion": (4, "theta", dihedral),
}


def listed(force: openmm.Force, scope: Scope, *, kind: str, energy: str, names: Sequence[str]) -> None:
    """Bonds, angles or torsions whose parameters have these names in the expression `energy`."""
    size, variable, measure = _KINDS[kind]
    count = getattr(force, f"getNum{kind}s")()
    columns = read_terms(getattr(force, f"get{kind}Parameters"), count, size + len(names))
    stage = scope.stage(count)
    variables = dict(zip(names, columns[size:], strict=True))
    stage.add_energy(stage.parse(energy, variables | {variable: measure(*map(stage.point, columns[:size]))}))


def custom_listed(force: openmm.Force, scope: Scope, *, kind: str) -> None:
    listed(force, scope, kind=kind, energy=force.getEnergyFunction(), names=parameter_names(force, f"Per{kind}"))


def cmap(force: openmm.CMAPTorsionForce, scope: Scope) -> None:
    if not force.getNumTorsions():
        return
    columns = read_terms(force.getTorsionParameters, force.getNumTorsions(), 9).astype(int)
    used, which = np.unique(columns[0], return_inverse=True)
    sizes, tables = [], []
    for size, energies in map(force.getMapParameters, used.tolist()):
        grid = np.reshape(plain(energies), (size, size), order="F")
        sizes.append(size)
        tables.append(spline_table(np.pad(grid, (0, 1), mode="wrap"), periodic=True))
    starts = np.cumsum([0, *map(len, tables)])
    stage = scope.stage(len(which))
    turns = [dihedral(*map(stage.point, atoms)) / (2 * np.pi) for atoms in (columns[1:5], columns[5:])]
    stage.add_energy(spline(np.concatenate(tables), starts[which], turns, [np.take(sizes, which)] * 2, periodic=True))


def external(force: openmm.CustomExternalForce, scope: Scope) -> None:
    names = parameter_names(force, "PerParticle")
    particles, *values = read_terms(force.getParticleParameters, force.getNumParticles(), 1 + len(names))
    stage = scope.stage(len(particles))
    variables = dict(zip(names, values, strict=True)) | stage.coordinates(stage.point(particles))
    stage.add_energy(stage.parse(force.getEnergyFunction(), variables))


def compound(force: openmm.CustomCompoundBondForce, scope: Scope) -> None:
    _between_points(force, scope, force.getNumParticlesPerBond(), "p", Stage.point)


def centroid(force: openmm.CustomCentroidBondForce, scope: Scope) -> None:
    groups, members, shares = [], [], []
    for group in range(force.getNumGroups()):
        particles, weights = force.getGroupParameters(group)
        weights = np.array(weights) if len(weights) else scope.masses[list(particles)]
        groups += [group] * len(particles)
        members += particles
        shares += list(weights / weights.sum())
    centres = scope.allocate(3 * force.getNumGroups()).reshape(3, -1)
    stage = scope.stage(len(members))
    for slots, coordinate in zip(centres, stage.point(np.array(members)), strict=True):
        stage.add(slots[groups], coordinate * np.array(shares))
    _between_points(
        force, scope, force.getNumGroupsPerBond(), "g", lambda stage, group: list(map(stage.slot, centres[:, group]))
    )


def _between_points(
    force: openmm.Force, scope: Scope, size: int, prefix: str, locate: Callable[[Stage, np.ndarray], list[Node]]
) -> None:
    names = parameter_names(force, "PerBond")
    columns = read_terms(force.getBondParameters, force.getNumBonds(), size + len(names))
    stage = scope.stage(force.getNumBonds())
    variables: dict[str, Any] = dict(zip(names, columns[size:], strict=True))
    for number, indices in enumerate(columns[:size].astype(int), start=1):
        point = locate(stage, indices)
        variables |= {f"{prefix}{number}": point, **stage.coordinates(point, str(number))}
    stage.add_energy(stage.parse(force.getEnergyFunction(), variables))
