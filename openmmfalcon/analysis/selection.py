"""A bounded number of draws that stand for an ensemble, for choices that need no error bar."""

from typing import TYPE_CHECKING

import numpy as np

from openmmfalcon.inference.weights import systematic_resample

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble


def weighted_sample(ensemble: "Ensemble", most: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `most` distinct rows, and positive weights for them that sum to 1. They are the same at every call."""
    weights = ensemble.weights
    if len(weights) > most:
        weights = np.bincount(systematic_resample(weights, most, np.random.default_rng(0)))
    rows = np.flatnonzero(weights > 0)
    return rows, weights[rows] / weights[rows].sum()
