"""Signed importance weights, kept as the log of their size and a sign."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from openmmfalcon.errors import FalconError, UnreliableEstimateError

# Resampling can use only the positive weights. A negative share of 0.4% can shift a 2% basin by 0.2 kT.
MAX_NEGATIVE_SHARE = 1e-4


@dataclass(frozen=True, eq=False)
class Draws:
    """Weighted conformations. The mean of sign · exp(log_weight) over all n rows is an unbiased estimate of Z.

    Attributes:
        positions: (n, N, 3) float32, nm.
        energies: (n,) float64, kJ/mol.
        log_weights: (n,) float64, the log of each weight's size; −inf for a zero weight.
        signs: (n,) int8.
        families: None for independent draws, or (n,) int64 labels. Rows that share a label depend on each other
            (one SMC population, or copies of one draw); different labels are independent.
    """

    positions: np.ndarray
    energies: np.ndarray
    log_weights: np.ndarray
    signs: np.ndarray
    families: np.ndarray | None = None

    def __post_init__(self) -> None:
        columns = (self.energies, self.log_weights, self.signs, self.families)
        if any(column is not None and column.shape != (len(self.positions),) for column in columns):
            raise ValueError("Every array of Draws needs one entry for each conformation.")
        if not (self.log_weights < np.inf).all():
            raise ValueError("A log-weight is NaN or +inf. A draw that cannot be scored takes -inf.")

    def __len__(self) -> int:
        return len(self.log_weights)

    def family_indices(self) -> np.ndarray:
        """Each row's family, numbered from 0 without gaps. An independent draw is a family of its own."""
        if self.families is None:
            return np.arange(len(self))
        labels = self.families - self.families.min()
        if labels.max() > 4 * len(self):
            return np.unique(labels, return_inverse=True)[1]
        # Dense labels need no sort.
        return (np.cumsum(np.bincount(labels) > 0) - 1)[labels]


def concatenate(parts: Sequence[Draws]) -> Draws:
    """Join independent sets of draws for one target, keeping the families of different sets apart."""
    families = None
    if any(part.families is not None for part in parts):
        labels = [part.family_indices() for part in parts]
        sizes = np.array([len(label) / (label.max() + 1) for label in labels])
        # Small families are pooled to the size of the largest, which would otherwise look like a heavy tail.
        pools = (sizes.max() / sizes).round().astype(np.int64)
        offsets = np.cumsum([0, *map(len, parts[:-1])])
        families = np.concatenate([labels[i] // pools[i] + offsets[i] for i in range(len(parts))])
    return Draws(
        np.concatenate([part.positions for part in parts]),
        np.concatenate([part.energies for part in parts]),
        np.concatenate([part.log_weights for part in parts]),
        np.concatenate([part.signs for part in parts]),
        families,
    )


def scaled_weights(log_weights: np.ndarray, signs: np.ndarray | None = None) -> np.ndarray:
    """Signed float64 weights, divided by the largest size so that none overflows."""
    largest = log_weights.max()
    if largest == -np.inf:
        return np.zeros(len(log_weights))
    weights = np.subtract(log_weights, largest, dtype=np.float64)
    np.exp(weights, out=weights)
    if signs is not None:
        weights *= signs
    return weights


def effective_count(weights: np.ndarray) -> float:
    """Kish's (Σw)² / Σw². Weights without a positive sum estimate nothing, and count as 0."""
    total, squares = weights.sum(), weights @ weights
    return float(total**2 / squares) if total > 0 and squares > 0 else 0.0


def ess_fraction(log_weights: np.ndarray, signs: np.ndarray | None = None) -> float:
    """Kish's effective count of independent draws as a share of all of them, zero weights included."""
    return effective_count(scaled_weights(log_weights, signs)) / len(log_weights)


def longest_step(log_weights: np.ndarray, kept_ess: float, shortest: float, longest: float) -> float:
    """The largest power of the weights, within limits, that keeps this share of the ESS of those that are not zero."""
    finite = log_weights[np.isfinite(log_weights)]
    steps = np.geomspace(longest, shortest, 40).tolist()
    return next((step for step in steps if not len(finite) or ess_fraction(step * finite) >= kept_ess), shortest)


def bennett(log_ratios: np.ndarray) -> float:
    """Bennett's estimate of ln ∫ p, from ln(p / q) at equally many draws of p and of the normalised q."""
    finite = log_ratios[np.isfinite(log_ratios)]
    if not len(finite):
        raise FalconError("No conformation that was tried has a finite energy. Check the System's parameters.")
    # Clashes give ratios so low that they would use up the bisection.
    low, high = float(np.median(finite)) - 100, float(finite.max()) + 1
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if np.tanh((log_ratios - middle) / 2).sum() > 0 else (low, middle)
    return low


def overlap(log_ratios: np.ndarray) -> float:
    """∫ min(p, q), from ln(p / q) at equally many draws of each, both normalised."""
    return float(1 - np.tanh(abs(log_ratios) / 2).mean())


def negative_share(log_weights: np.ndarray, signs: np.ndarray) -> float:
    """Σ|w| over the negative weights, divided by Σ|w| over all."""
    sizes = scaled_weights(log_weights)
    total = sizes.sum()
    return float(sizes[signs < 0].sum() / total) if total > 0 else 0.0


def systematic_resample(weights: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """`n` ascending row indices. Row i comes ⌊n·pᵢ⌋ or ⌈n·pᵢ⌉ times, where p is the positive part of the weights."""
    cumulative = np.cumsum(np.maximum(weights, 0), dtype=np.float64)
    total = cumulative[-1]
    if not total > 0:
        raise UnreliableEstimateError("No draw has a positive weight. Draw more samples, or train for longer.")
    points = (np.arange(n) + rng.random()) * (total / n)
    # Rounding must not carry the last point past the last positive weight.
    return np.searchsorted(cumulative, np.minimum(points, np.nextafter(total, 0)), side="right")


def resample_populations(log_weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Resample within each row of `log_weights` (populations, size). Returns flat indices and the new log weights."""
    size = log_weights.shape[1]
    rows = np.arange(log_weights.size).reshape(log_weights.shape)
    for population, logs in zip(rows, log_weights, strict=True):
        if logs.max() > -np.inf:
            population[:] = population[systematic_resample(scaled_weights(logs), size, rng)]
    return rows.ravel(), np.repeat(np.logaddexp.reduce(log_weights, 1, keepdims=True) - np.log(size), size, 1)
