"""The wells of a motion, from a smoothed histogram of weighted draws."""

import math

import numpy as np

_BINS = 180
_SMOOTHING = math.radians(6)
_SIGNIFICANCE = 3.0
# A saddle this much deeper than the barrier, in kT, is a gap with no draws in it, and needs no test against noise.
_GAP = 4.0
# ⟨|z|⟩² / ⟨|z|²⟩ is at most π/4 for any Gaussian about zero, whose phase says nothing about wells.
_STEADY_AMPLITUDE = 0.83
# A ring's mode below this, about 0.015 nm, only bends the shape that its other modes give it.
_SMALLEST_AMPLITUDE = 0.45
_KERNEL = np.exp((np.cos(math.tau / _BINS * (np.arange(_BINS) - np.arange(_BINS)[:, None])) - 1) / _SMOOTHING**2)


class Wells:
    """Divides a motion by the phases of its complex coordinates, each within the wells of those before it.

    Attributes:
        count: the number of wells.
    """

    def __init__(self, coordinates: np.ndarray, weights: np.ndarray, variances: np.ndarray, barrier: float) -> None:
        """`coordinates` are (C, n). `weights` sum to 1, and `variances` to 1 / ESS. `barrier` is in kT."""
        self.count = 1
        self._tables: list[np.ndarray] = []
        labels = np.zeros(len(weights), dtype=np.intp)
        for z in coordinates:
            bins, table, count = _bins(z), [], 0
            for label in range(self.count):
                inside = labels == label
                w, size = weights[inside], abs(z[inside])
                arcs = np.zeros(_BINS, dtype=np.intp)
                is_steady = (w @ size) ** 2 > _STEADY_AMPLITUDE * w.sum() * (w @ size**2)
                if is_steady and w @ size > _SMALLEST_AMPLITUDE * w.sum():
                    density = _KERNEL @ np.bincount(bins[inside], w, _BINS)
                    variance = _KERNEL**2 @ np.bincount(bins[inside], variances[inside], _BINS)
                    arcs = _arcs(density, variance, barrier, lightest=variances.sum() / 2)
                table.append(count + arcs)
                count += int(arcs.max()) + 1
            self._tables.append(np.array(table))
            self.count, labels = count, self._tables[-1][labels, bins]

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        """(n,): the well of each draw."""
        labels = np.zeros(coordinates.shape[1], dtype=np.intp)
        for table, z in zip(self._tables, coordinates, strict=True):
            labels = table[labels, _bins(z)]
        return labels


def _bins(z: np.ndarray) -> np.ndarray:
    return np.floor(np.angle(z) * (_BINS / math.tau)).astype(np.intp) % _BINS


def _arcs(density: np.ndarray, variance: np.ndarray, barrier: float, lightest: float) -> np.ndarray:
    """Each bin's well. Every dip starts as a boundary, and the shallowest that fails is dropped until none does."""
    dips = np.flatnonzero((density <= np.roll(density, 1)) & (density < np.roll(density, -1)))
    while len(dips) > 1:
        arcs = np.searchsorted(dips, np.arange(_BINS), side="right") % len(dips)
        peaks = np.array([np.where(arcs == arc, density, 0).argmax() for arc in range(len(dips))])
        after = np.roll(peaks, -1)
        lower = np.where(density[peaks] < density[after], peaks, after)
        depths = np.log(density[lower]) - np.log(np.maximum(density[dips], 1e-300))
        significant = density[lower] - density[dips] > _SIGNIFICANCE * np.sqrt(variance[lower] + variance[dips])
        holds = (depths > barrier) & (significant | (depths > barrier + _GAP)) & (density[lower] > lightest)
        if holds.all():
            return arcs
        dips = np.delete(dips, np.where(holds, np.inf, depths).argmin())
    return np.zeros(_BINS, dtype=np.intp)
