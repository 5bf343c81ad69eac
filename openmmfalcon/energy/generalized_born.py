"""Implicit solvent as stages: per-particle values such as Born radii, then energies that use them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openmm
from openmm import CustomGBForce

from openmmfalcon.energy.expression import Node
from openmmfalcon.energy.pairs import (
    COULOMB,
    all_pairs,
    cut_off,
    cutoff_of,
    exclusions,
    of_pair,
    pair_stage,
    per_particle,
)
from openmmfalcon.energy.stage import Scope, Stage, plain, read_terms

# GBSAOBCForce in the language of CustomGBForce: Onufriev, Bashford and Case's second model, with the ACE surface term.
_OBC_OFFSET = 0.009
_OBC_VALUES = [
    (
        "I",
        # The integral of 1/(4πs⁴) over the part of sphere 2 outside sphere 1. The first summand is the shell that
        # sphere 2 fills completely when sphere 1 lies inside it.
        "select(step(r + scaled2 - inner1), select(step(scaled2 - inner1 - r), 1/inner1 - l, 0)"
        "  + 0.5*(l - u) + (0.125*(r^2 - scaled2^2)*(u^2 - l^2) + 0.25*log(lower*u))/r, 0);"
        "l = 1/lower; u = 1/(r + scaled2); lower = max(inner1, abs(r - scaled2))",
        CustomGBForce.ParticlePairNoExclusions,
    ),
    ("inverse", "1/inner - tanh(psi*(1 + psi*(4.85*psi - 0.8)))/radius; psi = I*inner", CustomGBForce.SingleParticle),
    ("B", "1/inverse", CustomGBForce.SingleParticle),
]
_OBC_ENERGIES = [
    ("0.5*screening*charge^2*inverse + tension*(radius + 0.14)^2*(radius*inverse)^6", CustomGBForce.SingleParticle),
    (
        "screening*charge1*charge2*(1/sqrt(r^2 + B1*B2*exp(-r^2*inverse1*inverse2/4)) - shift)",
        CustomGBForce.ParticlePairNoExclusions,
    ),
]


def obc(force: openmm.GBSAOBCForce, scope: Scope) -> None:
    charge, radius, scale = read_terms(force.getParticleParameters, force.getNumParticles(), 3)
    inner = radius - _OBC_OFFSET
    cutoff = cutoff_of(force)
    constants = {
        "screening": COULOMB * (1 / force.getSolventDielectric() - 1 / force.getSoluteDielectric()),
        "tension": 4 * np.pi * plain(force.getSurfaceAreaEnergy()),
        "shift": 0.0 if cutoff is None else 1 / cutoff,
    }
    parameters = {"charge": charge, "radius": radius, "inner": inner, "scaled": inner * scale}
    _Model(force, replace(scope, parameters=constants), parameters, None).write(_OBC_VALUES, _OBC_ENERGIES)


def custom_gb(force: CustomGBForce, scope: Scope) -> None:
    values = [force.getComputedValueParameters(i) for i in range(force.getNumComputedValues())]
    energies = [force.getEnergyTermParameters(i) for i in range(force.getNumEnergyTerms())]
    _Model(force, scope, per_particle(force), exclusions(force)).write(values, energies)


class _Model:
    def __init__(
        self, force: openmm.Force, scope: Scope, parameters: Mapping[str, np.ndarray], excluded: np.ndarray | None
    ) -> None:
        self._force = force
        self._scope = scope
        self._parameters = parameters
        self._excluded = excluded
        self._count = force.getNumParticles()
        self._slots: dict[str, np.ndarray] = {}

    def write(self, values: Sequence[tuple[str, str, int]], energies: Sequence[tuple[str, int]]) -> None:
        for name, text, kind in values:
            slots = self._scope.allocate(self._count)
            if kind == CustomGBForce.SingleParticle:
                stage, value = self._of_particles(text)
                stage.add(slots, value)
            else:
                stage, r, pairs = self._over_pairs(kind)
                for i, j in (pairs, pairs[::-1]):
                    stage.add(slots[i], self._of_pairs(stage, text, r, i, j))
            self._slots[name] = slots
        for text, kind in energies:
            if kind == CustomGBForce.SingleParticle:
                stage, value = self._of_particles(text)
            else:
                stage, r, pairs = self._over_pairs(kind)
                value = self._of_pairs(stage, text, r, *pairs)
            stage.add_energy(value)

    def _of_particles(self, text: str) -> tuple[Stage, Node]:
        stage = self._scope.stage(self._count)
        variables: dict[str, Any] = stage.coordinates(stage.point(np.arange(self._count)))
        variables |= {name: stage.slot(slots) for name, slots in self._slots.items()}
        return stage, stage.parse(text, {**variables, **self._parameters})

    def _over_pairs(self, kind: int) -> tuple[Stage, Node, np.ndarray]:
        pairs = all_pairs(self._count, self._excluded if kind == CustomGBForce.ParticlePair else None)
        return *pair_stage(self._scope, *pairs), pairs

    def _of_pairs(self, stage: Stage, text: str, r: Node, i: np.ndarray, j: np.ndarray) -> Node:
        computed = {name: stage.slot(slots) for name, slots in of_pair(self._slots, i, j).items()}
        return cut_off(self._force, r, stage.parse(text, {"r": r, **of_pair(self._parameters, i, j), **computed}))
