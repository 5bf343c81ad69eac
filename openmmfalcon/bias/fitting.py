"""From a sampler's weighted draws to a bias force."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import openmm
from openmm import app

from openmmfalcon import arguments
from openmmfalcon.bias.density import fit_profile, joint_density
from openmmfalcon.bias.forces import Implementation, choose_implementation
from openmmfalcon.bias.solute import Solute
from openmmfalcon.bias.torsion_bias import MOST_TORSIONS, TorsionBias
from openmmfalcon.ensemble import Ensemble
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.estimate import thermal_energy
from openmmfalcon.molecule.geometry import dihedral
from openmmfalcon.molecule.graph import BondGraph
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.molecule.options import Dihedral, named_torsions
from openmmfalcon.molecule.stereo import axis_pivots, torsion_about
from openmmfalcon.molecule.symmetry import symmetry_classes

DEFAULT_BIAS_FACTOR = 10.0
DEFAULT_DRAWS = 200_000

_LEAST_ESS = 200
_SLOW_BARRIER = 3.0  # kT


def bias_force(
    sample: Callable[..., Ensemble],
    molecule: Molecule,
    torsions: Any,
    bias_factor: float,
    topology: app.Topology | None,
    atoms: Any,
    periodic: bool | None,
    implementation: Implementation,
    draws: int,
) -> openmm.Force:
    """`FalconSampler.bias_force`. Every argument is checked before the draws, which may mean training."""
    bias_factor = arguments.real_number(bias_factor, "bias_factor", "a number above 1, such as 10", lambda x: x > 1)
    draws = arguments.whole_number(draws, "draws", least=_LEAST_ESS)
    arguments.check_choice(periodic, "periodic", (None, True, False))
    choose_implementation(implementation)
    solute = Solute(molecule.elements, molecule.bonds)
    solute.locate(topology, atoms)
    candidates = _candidates(molecule) if torsions is None else _named(torsions, molecule)

    # SMC would resample away the draws of tiny weight that measure the barriers.
    ensemble = sample(draws, refine=False)
    if ensemble.ess < _LEAST_ESS:
        raise UnreliableEstimateError(
            f"{draws:,} draws are worth only {ensemble.ess:.0f} independent ones, and a bias needs {_LEAST_ESS}. "
            "Pass more `draws`, or train for longer with train(time_limit=...)."
        )
    counted = ensemble.weights != 0
    positions, weights = ensemble.positions._value, ensemble.weights[counted]
    angles = {each: dihedral(positions[:, each][counted], range(4)) for each in candidates}
    profiles = {each: fit_profile(angles[each], weights) for each in candidates}
    barriers = {each: profile.barrier for each, profile in profiles.items()}
    chosen = _slowest(barriers, molecule) if torsions is None else candidates

    q = joint_density(np.stack([angles[each] for each in chosen]), weights)
    epsilon = q.max() * math.exp(-max(profiles[each].depth for each in chosen))
    temperature = ensemble.temperature._value
    kt = thermal_energy(temperature)._value
    bias = TorsionBias(
        torsions=chosen,
        table=kt * (1 - 1 / bias_factor) * np.log(q + epsilon),
        barriers=[kt * barriers[each] for each in chosen],
        temperature=temperature,
        lengths=np.linalg.norm(np.diff(molecule.positions[np.array(chosen)], axis=1), axis=2),
        solute=solute,
    )
    return bias.force(topology=topology, atoms=atoms, periodic=periodic, implementation=implementation)


def _named(torsions: Any, molecule: Molecule) -> list[Dihedral]:
    named = named_torsions(torsions, molecule.chemistry, molecule.label)
    if not 1 <= len(named) <= MOST_TORSIONS:
        raise FalconError(
            f"A bias takes 1 to {MOST_TORSIONS} torsions, not {len(named)}. Leave them out for the slowest."
        )
    if held := sorted(named.keys() & _held_axes(molecule)):
        raise FalconError(
            f"The torsion about {molecule.label.join(held[0])} is held, so the draws know only one of its wells. "
            f"To bias it, make the sampler with free=[{held[0]}]."
        )
    if len(_one_for_each_ring(list(named.values()), molecule)) < len(named):
        raise FalconError(
            "Two of these torsions are in one ring, or in fused rings. They cannot turn apart, and a bias on both "
            "would trap the dynamics in twisted forms. Name only one of them."
        )
    return list(named.values())


def _candidates(molecule: Molecule) -> list[Dihedral]:
    """A dihedral about each bond that is not held, and whose turning does more than swap equivalent atoms."""
    chemistry = molecule.chemistry
    classes = symmetry_classes(chemistry.graph, chemistry.kinds)

    def is_rotor(pivot: int, branches: tuple[int, ...]) -> bool:
        is_flat = len(branches) == 2 and sum(chemistry.angles_at(pivot)) > math.radians(350)
        return (is_flat or len(branches) > 2) and len({classes[atom] for atom in branches}) == 1

    axes = {(chemistry.axis_end(k, j)[0], chemistry.axis_end(j, k)[0]) for j, k in molecule.bonds}
    dihedrals = {
        torsion_about(chemistry, axis)
        for axis in axes
        if not any(is_rotor(*pivot) for pivot in axis_pivots(chemistry, axis))
    }
    found = sorted(each for each in dihedrals if each and len(set(each)) == 4 and each[1:3] not in _held_axes(molecule))
    if not found:
        raise _nothing_slow()
    return found


def _slowest(barriers: dict[Dihedral, float], molecule: Molecule) -> list[Dihedral]:
    ranked = sorted(barriers, key=barriers.__getitem__, reverse=True)
    first, *others = _one_for_each_ring(ranked, molecule)[:MOST_TORSIONS]
    if not barriers[first]:
        raise _nothing_slow()
    return [first, *(each for each in others if barriers[each] >= _SLOW_BARRIER)]


def _one_for_each_ring(torsions: list[Dihedral], molecule: Molecule) -> list[Dihedral]:
    """Without those about a ring bond, where an earlier one is in the same system of fused rings."""
    graph = molecule.chemistry.graph
    rings = BondGraph(molecule.atoms, [bond for bond in graph.bonds if graph.ring_size(*bond)])
    kept: dict[object, Dihedral] = {}
    for each in torsions:
        kept.setdefault(min(rings.distances(each[1])) if each[1:3] in rings.bonds else each, each)
    return list(kept.values())


def _held_axes(molecule: Molecule) -> set[tuple[int, int]]:
    return {torsion.atoms[1:3] for torsion in molecule.held.torsions}


def _nothing_slow() -> FalconError:
    return FalconError(
        "No sampled torsion has a barrier between different conformers, so plain MD needs no bias. To bias one anyway, "
        "such as a methyl group's, name it in `torsions`."
    )
