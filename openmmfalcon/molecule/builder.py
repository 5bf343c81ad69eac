"""Coordinates from ideal lengths and angles, by minimising a scaffold of springs that has no clashes to trap it."""

import copy
import math
from itertools import combinations

import numpy as np
import openmm

from openmmfalcon.energy.contexts import make_context
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.graph import BondGraph
from openmmfalcon.molecule.held import HeldCentre, HeldConfiguration
from openmmfalcon.molecule.potential import energy_of, positions_of
from openmmfalcon.molecule.stereo import FLAT

# The scaffold's stiffnesses, for lengths in units of the mean bond.
_BOND, _ANGLE, _SPREAD, _TWIST = 400.0, 200.0, 10.0, 60.0
_SPREAD_RANGE = 7  # bonds
_ZIGZAG = 0.82  # An extended chain's length over that of its bonds.
_TETRAHEDRAL_IMPROPER = math.asin(1 / math.sqrt(3))
_MAX_ATTEMPTS = 40
_CAGE_ATTEMPTS = 6


def embed(chemistry: Chemistry, n_particles: int, wanted: HeldConfiguration, near: np.ndarray | None) -> np.ndarray:
    """(N, 3) positions with sound geometry in the `wanted` configuration, in which sign 0 means either hand.

    They grow from `near` if it is given, and otherwise from an extended layout of the graph. Pulling a centre through
    its flat form leads into traps, so hands are first left to chance and then set by exchanging branches.
    """
    graph = chemistry.graph
    atoms = list(graph.neighbours)
    steps = np.zeros((n_particles, n_particles))
    for atom in atoms:
        distances = graph.distances(atom)
        steps[atom, list(distances)] = list(distances.values())
    scale = float(np.mean([chemistry.length(*bond) for bond in graph.bonds]))
    scaffold = _scaffold(chemistry, steps, scale)
    unguided = make_context(copy.deepcopy(scaffold), {})
    scaffold.addForce(_guides(wanted))
    guided = make_context(scaffold, {})
    start = np.zeros((n_particles, 3))
    start[atoms] = _layout(steps[np.ix_(atoms, atoms)]) if near is None else near[atoms] / scale

    # Polycycles can knot, or turn a bridgehead inwards, so the best of several is kept.
    is_polycyclic = any(len(first & second) > 1 for first, second in combinations(graph.rings, 2))
    rng = np.random.default_rng(0)
    found: list[tuple[float, np.ndarray]] = []
    for attempt in range(_MAX_ATTEMPTS):
        positions = _descend(unguided, start + rng.normal(scale=min(0.2 + 0.1 * attempt, 1.0), size=start.shape))
        positions = scale * _descend(guided, _with_hands(positions, graph, wanted))
        if _is_sound(positions, chemistry, wanted):
            found.append((energy_of(guided), positions))
        if len(found) >= (_CAGE_ATTEMPTS if is_polycyclic else 1):
            break
    if not found:
        raise FalconError("No sound start structure could be built for this molecule. Pass positions for one.")
    return min(found, key=lambda result: result[0])[1]


def exchangeable_branches(graph: BondGraph, centre: int) -> tuple[int, int, list[int]] | None:
    """The two neighbours that can trade places by the smallest half turn, and the atoms that turn with them.

    There are none where rings are fused or bridged.
    """
    neighbours = graph.neighbours[centre]
    branches = {atom: graph.distances(atom, avoiding=(centre,)).keys() for atom in neighbours}
    options = [
        (a, b, sorted(branches[a] | branches[b]))
        for a, b in combinations(neighbours, 2)
        if len((branches[a] | branches[b]) & set(neighbours)) == 2
    ]
    return min(options, key=lambda option: len(option[2])) if options and len(neighbours) <= 4 else None


def _with_hands(positions: np.ndarray, graph: BondGraph, wanted: HeldConfiguration) -> np.ndarray:
    exchanges = {held: exchangeable_branches(graph, held.centre) for held in wanted.centres}
    caged = next((held for held, exchange in exchanges.items() if exchange is None), None)
    if caged is not None and geometry.handedness(positions, caged.centre, caged.neighbours) * (caged.sign or 1) < 0:
        positions = -positions
    for held, exchange in exchanges.items():
        if exchange is not None and geometry.handedness(positions, held.centre, held.neighbours) * held.sign < 0:
            *ends, moving = exchange
            origin = positions[held.centre]
            bisector = geometry.unit_vectors(positions[ends] - origin).sum(axis=0)
            positions[moving] = (positions[moving] - origin) @ geometry.rotation(bisector, math.pi) + origin
    return positions


def _descend(context: openmm.Context, positions: np.ndarray) -> np.ndarray:
    context.setPositions(positions)
    openmm.LocalEnergyMinimizer.minimize(context, 0.2, 1000)
    return positions_of(context)


def _layout(steps: np.ndarray) -> np.ndarray:
    """Classical multidimensional scaling of the distances along the graph."""
    squares = (_ZIGZAG * steps) ** 2
    gram = (squares.mean(axis=0) + squares.mean(axis=1, keepdims=True) - squares.mean() - squares) / 2
    values, vectors = np.linalg.eigh(gram)
    layout = (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1][:, :3]
    return np.pad(layout, ((0, 0), (0, 3 - layout.shape[1])))


def _scaffold(chemistry: Chemistry, steps: np.ndarray, scale: float) -> openmm.System:
    graph = chemistry.graph
    springs = openmm.HarmonicBondForce()
    for i, j in graph.bonds:
        springs.addBond(i, j, chemistry.length(i, j) / scale, _BOND)
    for centre, neighbours in graph.neighbours.items():
        for i, k in combinations(neighbours, 2):
            if steps[i, k] == 2:
                a, b = chemistry.length(i, centre), chemistry.length(centre, k)
                span = math.sqrt(a * a + b * b - 2 * a * b * math.cos(chemistry.angle(i, centre, k)))
                springs.addBond(i, k, span / scale, _ANGLE)
    for i, j in np.argwhere(np.triu((steps > 2) & (steps <= _SPREAD_RANGE))).tolist():
        springs.addBond(i, j, _ZIGZAG * steps[i, j], _SPREAD / steps[i, j] ** 2)
    system = openmm.System()
    for _ in steps:
        system.addParticle(1.0)
    system.addForce(springs)
    return system


def _guides(wanted: HeldConfiguration) -> openmm.PeriodicTorsionForce:
    """Torsions with one minimum each, at the wanted configuration."""
    guides = openmm.PeriodicTorsionForce()
    for torsion in wanted.torsions:
        guides.addTorsion(*torsion.atoms, 1, torsion.value + math.pi, _TWIST)
    for held in wanted.centres:
        for triple, sign in _faces(held) if held.sign else ():
            guides.addTorsion(held.centre, *triple, 1, sign * _TETRAHEDRAL_IMPROPER + math.pi, _TWIST)
    return guides


def _faces(held: HeldCentre) -> list[tuple[tuple[int, ...], int]]:
    """Each three of the centre's neighbours, and the handedness of their bonds."""
    triples = list(combinations(held.neighbours, 3))
    return [(triple, held.sign * (-1) ** n) for n, triple in enumerate(reversed(triples))]


def _is_sound(positions: np.ndarray, chemistry: Chemistry, wanted: HeldConfiguration) -> bool:
    for held in wanted.centres:
        volume = float(geometry.handedness(positions, held.centre, held.neighbours))
        if (volume * held.sign if held.sign else abs(volume)) < 1.5 * FLAT:
            return False
    if any(math.cos(geometry.dihedral(positions, torsion.atoms) - torsion.value) < 0.5 for torsion in wanted.torsions):
        return False
    bonds = chemistry.graph.bonds
    return all(abs(math.dist(*positions[list(bond)]) / chemistry.length(*bond) - 1) < 0.3 for bond in bonds)
