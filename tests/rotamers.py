"""Ensembles built by turning a molecule's bonds to chosen angles, so that every population is known exactly."""

import functools
import math

import numpy as np
from molecules import generic
from scipy.spatial.transform import Rotation
from synthetic_ensembles import carbon_chain, ensemble_of

from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.graph import BondGraph

STAGGERED = {180: 0.6, 60: 0.2, -60: 0.2}
EVEN = {180: 1 / 3, 60: 1 / 3, -60: 1 / 3}

built = functools.cache(generic)


def pick(rng, wells, n):
    """Wells drawn evenly, and the log-weights that give them the populations in `wells`."""
    chosen = rng.integers(len(wells), size=n)
    return np.array(list(wells))[chosen], np.log(list(wells.values()))[chosen]


def turn(x, topology, atoms, degrees):
    """Set a dihedral in each of the frames `x`, in place."""
    graph = BondGraph(range(x.shape[1]), [(a.index, b.index) for a, b in topology.bonds()])
    j, k = atoms[1:3]
    steps = np.radians(degrees) - geometry.dihedral(x, atoms)
    matrices = Rotation.from_rotvec(geometry.unit_vectors(x[:, k] - x[:, j]) * steps[:, None]).as_matrix()
    moving = [atom for atom, steps in graph.distances(k).items() if steps < graph.distances(j)[atom]]
    x[:, moving] = (x[:, moving] - x[:, [k]]) @ matrices.transpose(0, 2, 1) + x[:, [k]]


def weighted(rng, x, log_weights, topology, noise=0.002):
    positions = (x + rng.normal(0, noise, x.shape)).astype(np.float32)
    return ensemble_of(rng.normal(size=len(x)), log_weights, positions=positions, topology=topology)


def rotamers(molecule, torsions, n=6000, width=12, seed=0, inverting=None):
    """`torsions` maps four atoms to {degrees: population}. Half of the draws swap the two `inverting` atoms."""
    _, topology, start = built(molecule) if isinstance(molecule, str) else molecule
    rng, x, log_weights = np.random.default_rng(seed), np.tile(start, (n, 1, 1)), np.zeros(n)
    for atoms, wells in torsions.items():
        centres, logs = pick(rng, wells, n)
        turn(x, topology, atoms, rng.normal(centres, width))
        log_weights += logs
    if inverting:
        x[::2, inverting] = x[::2, inverting[::-1]]
    return weighted(rng, x, log_weights, topology)


def puckered_ring(size, shapes, n=6000, first=None):
    """A ring of united atoms. `shapes` maps (mode, amplitude in nm, phase in degrees) to a population."""
    topology, rng = carbon_chain(size), np.random.default_rng(0)
    atoms = list(topology.atoms())
    topology.addBond(atoms[0], atoms[-1])
    atoms[0].element = first or atoms[0].element
    chosen, log_weights = pick(rng, shapes, n)
    mode, amplitude, phase = chosen.T[:, :, None]
    angles, radius = math.tau * np.arange(size) / size, 0.074 / math.sin(math.pi / size)
    heights = amplitude * np.cos(mode * angles + np.radians(phase)) * np.sqrt(np.where(2 * mode == size, 1, 2) / size)
    x = np.stack(np.broadcast_arrays(radius * np.cos(angles), radius * np.sin(angles), heights), axis=-1)
    return weighted(rng, x, log_weights, topology, noise=0.004)
