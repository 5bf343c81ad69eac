"""The measures of the FALCON paper, as its benchmark code `transferable-samplers` defines them."""

import math
from typing import NamedTuple

import numpy as np
from reference_chain import Backbone
from reference_molecule import dihedrals
from scipy import sparse

from openmmfalcon.inference.weights import effective_count
from openmmfalcon.optional import import_optional

_CLIPPED_SHARE = 0.002
_TURN = np.float32(2 * math.pi)
_ROWS = 8  # of the costs at a time, which stay in the processor's cache
_GROUPS = 20
_ROUNDING = 1e-9


class Sample(NamedTuple):
    """Equally weighted conformations: `energies` (n,) in kT, and every φ and ψ as `radians` (n, K)."""

    energies: np.ndarray
    radians: np.ndarray

    @classmethod
    def of(cls, backbone: Backbone, positions: np.ndarray, energies: np.ndarray) -> "Sample":
        return cls(energies, np.radians(dihedrals(positions, backbone.quads[backbone.is_proper])))

    def distances(self, other: "Sample") -> tuple[float, float]:
        """Energy-W2 and torus-W2."""
        return energy_w2(self.energies, other.energies), torus_w2(self.radians, other.radians)


def clipped_ess_fraction(weights: np.ndarray) -> float:
    """Kish's fraction after deleting the heaviest 0.2% of the draws, which flatters a model with a heavy tail."""
    kept = weights[np.argsort(abs(weights))[: len(weights) - int(_CLIPPED_SHARE * len(weights))]]
    return effective_count(kept) / len(kept)


def energy_w2(a: np.ndarray, b: np.ndarray) -> float:
    """The 2-Wasserstein distance between equally many energies. On a line, the best plan pairs them in order."""
    return math.sqrt(np.mean((np.sort(a) - np.sort(b)) ** 2))


def torus_w2(a: np.ndarray, b: np.ndarray) -> float:
    """The exact 2-Wasserstein distance between two sets (n, K) of radians, with squared wrapped differences as costs.

    Few of the n² edges can be part of the best plan. So this solves on a small set of them, adds edges whose cost is
    below the sum of their ends' dual potentials, and repeats. When there is no such edge, the plan is the best of all.
    """
    ot = import_optional("ot", "benchmarks", "The torus distance")
    # Resampling makes copies, which count as one heavier point.
    (a, sources, supply), (b, targets, demand) = (
        np.unique(each, axis=0, return_inverse=True, return_counts=True) for each in (a, b)
    )
    # Sorted columns would put all of a row's good edges in one of the groups that offer one each.
    order = np.random.default_rng(0).permutation(len(b))
    b, demand, targets = b[order], demand[order], np.argsort(order)[targets]
    costs = _costs(a, b)
    # Pairing the sets row by row is a plan, so there always is one.
    edges = np.union1d(sources * len(b) + targets, _improving(costs, np.full(len(a), np.inf), np.zeros(len(b))))
    while True:
        rows, columns = np.divmod(edges, len(b))
        graph = sparse.coo_matrix((costs[rows, columns].astype(float), (rows, columns)), shape=costs.shape)
        _, solution = ot.emd(supply.astype(float), demand.astype(float), graph, numItermax=10**9, log=True)
        more = np.setdiff1d(_improving(costs, solution["u"], solution["v"]), edges, assume_unique=True)
        if not len(more):
            return math.sqrt(solution["cost"] / len(sources))
        edges = np.concatenate([edges, more])


def _costs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(len(a), len(b)) in single precision, which is that of the conformations."""
    a, b = (np.ascontiguousarray(each.T % (2 * math.pi), dtype=np.float32) for each in (a, b))
    costs = np.zeros((a.shape[1], b.shape[1]), np.float32)
    for start in range(0, len(costs), _ROWS):
        for own, other in zip(a[:, start : start + _ROWS, None], b, strict=True):
            gaps = abs(own - other)
            costs[start : start + _ROWS] += np.minimum(gaps, _TURN - gaps) ** 2
    return costs


def _improving(costs: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Flat indices of edges with cost < uᵢ + vⱼ: for each row, the best one in each of a few groups of columns."""
    width = math.ceil(len(v) / _GROUPS)
    offsets = np.arange(0, len(v), width)
    reduced = np.full((_ROWS, len(offsets) * width), np.inf)
    columns = np.empty((len(costs), len(offsets)), dtype=int)
    for start in range(0, len(costs), _ROWS):
        block = costs[start : start + _ROWS]
        np.subtract(block, v, out=reduced[: len(block), : len(v)])
        columns[start : start + _ROWS] = reduced[: len(block)].reshape(len(block), -1, width).argmin(axis=2) + offsets
    rows = np.arange(len(costs))[:, None]
    return (rows * len(v) + columns)[costs[rows, columns] - v[columns] < u[:, None] - _ROUNDING]
