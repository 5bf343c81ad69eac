"""Smooth periodic densities of weighted angles, on a grid whose nodes are −π + 2πi / NODES.

Everything is fitted in the logarithm. A barrier's top holds only a few draws of tiny weight, and a kernel estimate of
the density itself would bury them under the wells' tails.
"""

import math

import numpy as np

NODES = 48
# In kT below the peak. Nothing is resolved further down: a peptide bond's barrier is 25 to 35.
DEEPEST = 45.0

_SMOOTHING = 10.0  # 1 / variance of the third differences that real profiles have on this grid, in kT
_BANDWIDTHS = (6.0, 3.0, 2.0, 1.3)  # nodes
_PRIOR_DRAWS = 3.0
_LEAST_CORRECTION = 0.1
# A basin lies at most this far above the deepest, and has a rim at least this high, in kT.
_HIGHEST_BASIN, _LOWEST_RIM = 10.0, 1.5


def log_profile(angles: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """ln of one torsion's probability at each node (NODES,), from angles (n,) and weights that sum to 1.

    It minimises Σ n_i (f_i − ln W_i)² + λ Σ (Δ³f)², where bin i has the weight W_i in n_i effective draws. So the
    flanks of the wells are carried on across bins that have no draws.
    """
    sums, squares = _histograms(angles[None], weights)
    floor = sums.max() * math.exp(-DEEPEST)
    counts = np.divide(sums**2, squares, out=(sums > 0).astype(float), where=sums > floor)
    differences = np.linalg.matrix_power(np.roll(np.eye(NODES), 1, 1) - np.eye(NODES), 3)
    normal = np.diag(counts) + _SMOOTHING * differences.T @ differences
    logs = np.linalg.solve(normal, counts * np.log(np.maximum(sums, floor)))
    return np.maximum(logs, math.log(floor))


def barrier(log_probabilities: np.ndarray) -> float:
    """The highest pass, in kT, on the easiest way from the deepest basin to any other. 0 if there is no other."""
    heights = np.roll(log_probabilities.max() - log_probabilities, -log_probabilities.argmax())
    passes = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return float(passes[(heights <= _HIGHEST_BASIN) & (passes - heights >= _LOWEST_RIM)].max(initial=0))


def joint_density(angles: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """q in rad⁻ᵈ at the nodes (NODES,) * d, from angles (d, n) and weights that sum to 1.

    It starts as the product of the profiles, which know the barriers best. Then it is multiplied by ever less smoothed
    ratios of the draws to itself, each shrunk towards 1 where few draws support it.
    """
    from scipy.ndimage import gaussian_filter

    dimension = len(angles)
    profiles = np.ix_(*(np.exp(log_profile(each, weights)) for each in angles))
    q = math.prod(profiles, start=np.ones(()))
    sums, squares = _histograms(angles, weights)
    for bandwidth in _BANDWIDTHS if dimension > 1 else ():
        ratio, power = (gaussian_filter(part, bandwidth, mode="wrap") for part in (sums / q, squares / q**2))
        # What one more draw of the local weight would add to the ratio. It is unbounded where there are none.
        one_draw = np.divide(power, ratio, out=np.full_like(q, np.inf), where=ratio > 0)
        prior = _PRIOR_DRAWS * one_draw / (2 * math.sqrt(math.pi) * bandwidth) ** dimension
        q = q * np.maximum(1 + (ratio - 1) / (1 + prior), _LEAST_CORRECTION)
        for axis, profile in enumerate(profiles):
            q = q * profile / q.sum(tuple(set(range(dimension)) - {axis}), keepdims=True)
    return q / (q.sum() * (math.tau / NODES) ** dimension)


def _histograms(angles: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Σw and Σw² at each node. Σw is 0 where negative weights prevail."""
    shape = (NODES,) * len(angles)
    nodes = np.ravel_multi_index(tuple(np.rint((angles + math.pi) * (NODES / math.tau)).astype(int)), shape, "wrap")
    sums, squares = (np.bincount(nodes, part, math.prod(shape)).reshape(shape) for part in (weights, weights**2))
    return np.maximum(sums, 0), squares
