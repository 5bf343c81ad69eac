"""Refusals of Systems and positions that the method cannot sample."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import openmm
from openmm import app

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.graph import Pair

MAX_PARTICLES = 500
LARGEST_RING = 8
_IMPLICIT_SOLVENT = "Make a System of the solute alone, with NoCutoff and an implicit solvent such as GBn2 or OBC2."
_KT = 2.5  # kJ/mol. Only sets how far a soft bond may stretch.


def check_system(system: openmm.System, masses: np.ndarray, topology: app.Topology | None) -> None:
    """The refusals that need no bond graph."""
    n = system.getNumParticles()
    forces = [type(force).__name__ for force in system.getForces()]
    if system.usesPeriodicBoundaryConditions() or any("Barostat" in name for name in forces):
        raise FalconError(f"The System is periodic, and only one isolated molecule can be sampled. {_IMPLICIT_SOLVENT}")
    if "DrudeForce" in forces:
        raise FalconError(
            "The System has Drude particles, which are not at the temperature of the atoms. "
            "Use a fixed-charge force field or AMOEBA."
        )
    if n > MAX_PARTICLES:
        raise FalconError(
            f"The System has {n} particles, and the limit is {MAX_PARTICLES}. Sample a smaller fragment, "
            "and replace any explicit solvent with an implicit one."
        )
    real = [index for index in range(n) if not system.isVirtualSite(index)]
    if len(real) < 2:
        raise FalconError("The System has fewer than two atoms, so it has no conformations. Add the molecule to it.")
    if fixed := [index for index in real if not masses[index] > 0]:
        raise FalconError(
            f"Particles {fixed[:10]} have no mass, so OpenMM keeps them fixed in space. Give them their masses back, "
            "and restrain distances or torsions within the molecule instead."
        )
    if topology is not None and topology.getNumAtoms() != n:
        raise FalconError(
            f"The topology has {topology.getNumAtoms()} atoms but the System has {n} particles. "
            "Pass the topology that the System was made from, with its extra particles."
        )


def check_finite(frames: np.ndarray, subject: str) -> None:
    """Refuse (F, N, 3) frames with NaN or infinite coordinates. `subject` is a plural noun for them."""
    if bad := np.flatnonzero(~np.isfinite(frames).all(axis=(0, 2))).tolist():
        raise FalconError(
            f"The {subject} are NaN or infinite at particles {bad[:10]}. If a simulation blew up, use what it had "
            "before that."
        )


def check_one_molecule(chemistry: Chemistry) -> None:
    """Refuse several molecules, and say what they are."""
    parts = chemistry.graph.components
    if len(parts) == 1:
        return
    if not chemistry.graph.bonds:
        raise FalconError("The System has no bonds. For a machine-learned potential, pass a topology that lists them.")
    formulas = Counter(_formula(chemistry.symbol(atom) for atom in part) for part in parts)
    if "H2O" in formulas:
        raise FalconError(f"The System has explicit water, and only one molecule can be sampled. {_IMPLICIT_SOLVENT}")
    listed = ", ".join(f"{count} × {formula}" if count > 1 else formula for formula, count in formulas.most_common(5))
    raise FalconError(
        f"The System has {len(parts)} molecules with no bond between them ({listed}), and only one can be sampled. "
        "Make a System for each. If they are one molecule, pass a topology that lists the missing bonds."
    )


def check_graph(chemistry: Chemistry, declared: set[Pair], label: Callable[[int], str]) -> None:
    """Refuse a topology that contradicts the System, constraints that are not bonds, and macrocycles."""
    graph, springs = chemistry.graph, chemistry.terms.springs
    real = graph.neighbours.keys()
    if foreign := sorted(ends for ends in declared - set(graph.bonds) - springs.keys() if real >= set(ends)):
        raise FalconError(
            f"The topology has bonds that the System lacks ({_list_pairs(foreign, label)}), so its atoms are probably "
            "in another order. Pass the topology that the System was made from, or none."
        )
    if rigid := sorted({ends for ends, spring in springs.items() if spring.stiffness == math.inf} - set(graph.bonds)):
        raise FalconError(
            f"The System constrains distances that are not bonds ({_list_pairs(rigid, label)}), as HAngles and rigid "
            "water do. Make it with constraints=None, HBonds or AllBonds and rigidWater=False, and use a restraint for "
            "any other distance."
        )
    if graph.rings and len(graph.rings[-1]) > LARGEST_RING:
        ring = sorted(graph.rings[-1])
        raise FalconError(
            f"The molecule is a macrocycle: {label(ring[0])} is in a ring of {len(ring)} atoms, and rings of more than "
            f"{LARGEST_RING} cannot be sampled reliably. Use replica exchange for it, or sample an open-chain analogue."
        )


def _bond_limits(chemistry: Chemistry) -> np.ndarray:
    """(3, bonds): the shortest credible, the expected and the longest credible length of each bond, in nm."""
    limits = []
    for ends in chemistry.graph.bonds:
        if ends in chemistry.terms.springs:
            length, stiffness = chemistry.terms.springs[ends]
            slack = max(0.35 * length, 6 * math.sqrt(_KT / stiffness))
        else:
            length = chemistry.single_bond_length(*ends)
            slack = 0.4 * length if all(map(chemistry.symbol, ends)) else math.inf
        limits.append((length - slack, length, length + slack))
    return np.array(limits).T


def check_bond_lengths(frames: np.ndarray, chemistry: Chemistry, label: Callable[[int], str], subject: str) -> None:
    """Refuse (F, N, 3) frames in the wrong unit or atom order. `subject` is a plural noun for them."""
    first, second = np.array(chemistry.graph.bonds).T
    lengths = np.linalg.norm(frames[:, first] - frames[:, second], axis=-1)
    shortest, expected, longest = _bond_limits(chemistry)
    wrong = (lengths < shortest) | (lengths > longest)
    if not wrong.any():
        return
    low, scale, high = np.quantile(lengths / expected, [0.1, 0.5, 0.9])
    if high < 1.5 * low and 7 < scale < 13:
        raise FalconError(
            f"The {subject} seem to be in ångström: their bonds are {scale:.1f} times too long. Bare numbers are read "
            "as nm, so divide by 10 or attach the unit, as in `positions * openmm.unit.angstrom`."
        )
    if high < 1.5 * low and not 0.7 < scale < 1.3:
        raise FalconError(f"The {subject} have bonds {scale:.2g} times as long as they should be. Give them in nm.")
    frame = int(wrong.any(axis=1).argmax())
    worst = sorted(np.flatnonzero(wrong[frame]), key=lambda bond: -abs(lengths[frame, bond] - expected[bond]))
    listed = ", ".join(
        f"{label(first[bond])}-{label(second[bond])} (particles {first[bond]} and {second[bond]}) is "
        f"{lengths[frame, bond]:.3f} nm, not {expected[bond]:.3f}"
        for bond in worst[:3]
    )
    raise FalconError(
        f"The {subject} do not fit the System: {len(worst)} of its {len(expected)} bonds are stretched or crushed. "
        f"{listed}. The atoms are probably in another order, or the molecule is split across a periodic box. Use "
        "coordinates from the structure that the System was made from."
    )


def _formula(symbols: Iterable[str | None]) -> str:
    counts = Counter(symbol or "X" for symbol in symbols)
    order = sorted(counts, key=lambda symbol: (symbol != "C", symbol != "H", symbol))
    return "".join(f"{symbol}{counts[symbol] if counts[symbol] > 1 else ''}" for symbol in order)


def _list_pairs(pairs: list[Pair], label: Callable[[int], str]) -> str:
    listed = ", ".join(f"{label(i)}-{label(j)}" for i, j in pairs[:4])
    return listed if len(pairs) <= 4 else f"{listed} and {len(pairs) - 4} more"
