"""Which forces have kernels, and how each is written as stages."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import openmm

from openmmfalcon.energy import bonded, generalized_born, pairs
from openmmfalcon.energy.stage import Scope, parameter_names
from openmmfalcon.energy.tables import tabulated


def may_have_kernel(force: openmm.Force) -> bool:
    if isinstance(force, openmm.CustomCVForce):
        return all(may_have_kernel(force.getCollectiveVariable(i)) for i in range(force.getNumCollectiveVariables()))
    return type(force) in _WRITERS and not force.usesPeriodicBoundaryConditions()


def lower(force: openmm.Force, scope: Scope) -> None:
    """Appends the force's stages to the scope's, or raises `NoKernelError`. OpenMM must have accepted the force."""
    defaults, functions = {}, {}
    if hasattr(force, "getNumGlobalParameters"):
        names = parameter_names(force, "Global")
        defaults = {name: force.getGlobalParameterDefaultValue(i) for i, name in enumerate(names)}
    if hasattr(force, "getNumTabulatedFunctions"):
        functions = {
            force.getTabulatedFunctionName(i): tabulated(force.getTabulatedFunction(i))
            for i in range(force.getNumTabulatedFunctions())
        }
    _WRITERS[type(force)](force, replace(scope, parameters={**defaults, **scope.parameters}, functions=functions))


def _collective(force: openmm.CustomCVForce, scope: Scope) -> None:
    """Each variable is the energy of an inner force, summed in a slot of its own."""
    slots = {}
    for i, slot in enumerate(scope.allocate(force.getNumCollectiveVariables()).tolist()):
        slots[force.getCollectiveVariableName(i)] = slot
        lower(force.getCollectiveVariable(i), replace(scope, energy_slot=slot))
    stage = scope.stage(1)
    stage.add_energy(stage.parse(force.getEnergyFunction(), {name: stage.slot(slot) for name, slot in slots.items()}))


_WRITERS: dict[type, Callable[..., None]] = {
    openmm.HarmonicBondForce: partial(bonded.listed, kind="Bond", energy="k/2*(r - r0)^2", names=["r0", "k"]),
    openmm.HarmonicAngleForce: partial(bonded.listed, kind="Angle", energy="k/2*(theta - t0)^2", names=["t0", "k"]),
    openmm.PeriodicTorsionForce: partial(
        bonded.listed, kind="Torsion", energy="k*(1 + cos(n*theta - phase))", names=["n", "phase", "k"]
    ),
    openmm.RBTorsionForce: partial(
        bonded.listed,
        kind="Torsion",
        energy="c0 + x*(c1 + x*(c2 + x*(c3 + x*(c4 + x*c5)))); x = -cos(theta)",
        names=["c0", "c1", "c2", "c3", "c4", "c5"],
    ),
    openmm.CMAPTorsionForce: bonded.cmap,
    openmm.CustomBondForce: partial(bonded.custom_listed, kind="Bond"),
    openmm.CustomAngleForce: partial(bonded.custom_listed, kind="Angle"),
    openmm.CustomTorsionForce: partial(bonded.custom_listed, kind="Torsion"),
    openmm.CustomExternalForce: bonded.external,
    openmm.CustomCompoundBondForce: bonded.compound,
    openmm.CustomCentroidBondForce: bonded.centroid,
    openmm.NonbondedForce: pairs.nonbonded,
    openmm.CustomNonbondedForce: pairs.custom_nonbonded,
    openmm.CustomHbondForce: pairs.hydrogen_bonds,
    openmm.GBSAOBCForce: generalized_born.obc,
    openmm.CustomGBForce: generalized_born.custom_gb,
    openmm.CustomCVForce: _collective,
}
