"""Smooth periodic densities of weighted angles, on a grid whose nodes are −π + 2πi / NODES.

Everything is fitted in the logarithm. A barrier's top holds only a few draws of tiny weight, and a kernel estimate of
the density itself would bury them under the wells' tails.
"""

import math
from typing import NamedTuple

import numpy as np

NODES = 48

# In kT below the peak. Nothing is resolved further down: a peptide bond's barrier is 25 to 35.
_DEEPEST = 45.0
# A profile levels off this far under its barrier, and at least this far under its peak, in kT. Flattening more would
# only send the dynamics into clashes and strain, where the draws say least.
_MARGIN, _LEAST_DEPTH = 3.0, 7.0
_SMOOTHING = 10.0  # 1 / variance of the third differences that real profiles have on this grid
_TRUSTED_DRAWS = 3.0
_SHORTFALL = 2.0  # kT
_REFITS = 8
_BANDWIDTHS = (6.0, 3.0, 2.0, 1.3)  # nodes
_LEAST_CORRECTION = 0.1
# A basin lies at most this far above the deepest, and has a rim at least this high, in kT.
_HIGHEST_BASIN, _LOWEST_RIM = 10.0, 1.5


class Profile(NamedTuple):
    """One torsion's free energy, in kT above its lowest.

    Attributes:
        heights: (NODES,).
        barrier: The highest pass on the easiest way from the deepest basin to any other, or 0 if there is no other.
    """

    heights: np.ndarray
    barrier: float

    @property
    def depth(self) -> float:
        """How far up it is worth flattening."""
        return max(self.barrier + _MARGIN, _LEAST_DEPTH)

    @property
    def probabilities(self) -> np.ndarray:
        """(NODES,), levelled off at `depth`."""
        sizes = np.exp(-self.heights) + math.exp(-self.depth)
        return sizes / sizes.sum()


def fit_profile(angles: np.ndarray, weights: np.ndarray) -> Profile:
    """From angles (n,) and weights that sum to 1.

    It minimises Σ n_i (f_i − ln W_i)² + λ Σ (Δ³f)², where bin i has the weight W_i in n_i effective draws. So the
    flanks of the wells are carried on across bins that have no draws. A sum of few weights is seldom much too high, but
    is far too low if those draws happen to clash. So bins count for less the further they fall below the fit.
    """
    sums, squares = _histograms(angles[None], weights)
    floor = sums.max() * math.exp(-_DEEPEST)
    counts = np.divide(sums**2, squares, out=np.zeros(NODES), where=sums > floor)
    measured, trusted = np.log(np.maximum(sums, floor)), counts >= min(_TRUSTED_DRAWS, counts.max())
    differences = np.linalg.matrix_power(np.roll(np.eye(NODES), 1, 1) - np.eye(NODES), 3)
    say = counts * trusted
    for _ in range(_REFITS):
        logs = np.linalg.solve(np.diag(say) + _SMOOTHING * differences.T @ differences, say * measured)
        say = counts / (1 + (np.maximum(logs - measured, 0) / _SHORTFALL) ** 2) ** 2
    # A bin with no draws cannot hold much more than one draw's weight.
    logs = np.where(sums > floor, logs, np.minimum(logs, math.log(weights @ weights)))
    heights = np.minimum(logs.max() - logs, _DEEPEST)
    return Profile(heights, _barrier(heights, trusted))


def _barrier(heights: np.ndarray, trusted: np.ndarray) -> float:
    heights, trusted = (np.roll(each, -heights.argmin()) for each in (heights, trusted))
    passes = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return float(passes[trusted & (heights <= _HIGHEST_BASIN) & (passes - heights >= _LOWEST_RIM)].max(initial=0))


def joint_density(angles: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """q in rad⁻ᵈ at the nodes (NODES,) * d, from angles (d, n) and weights that sum to 1.

    It starts as the product of the profiles, which know the barriers best. Then it is multiplied by ever less smoothed
    ratios of the draws to itself, each shrunk towards 1 where few draws support it.
    """
    from scipy.ndimage import gaussian_filter

    dimension = len(angles)
    profiles = np.ix_(*(fit_profile(each, weights).probabilities for each in angles))
    q = math.prod(profiles, start=np.ones(()))
    sums, squares = _histograms(angles, weights)
    for bandwidth in _BANDWIDTHS if dimension > 1 else ():
        ratio, power = (gaussian_filter(part, bandwidth, mode="wrap") for part in (sums / q, squares / q**2))
        # What one more draw of the local weight would add to the ratio. It is unbounded where there are none.
        one_draw = np.divide(power, ratio, out=np.full_like(q, np.inf), where=ratio > 0)
        prior = _TRUSTED_DRAWS * one_draw / (2 * math.sqrt(math.pi) * bandwidth) ** dimension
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
