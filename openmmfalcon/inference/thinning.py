"""Fewer draws in the place of many, with the same Z on average and with honest error bars."""

import numpy as np

from openmmfalcon.inference.weights import Draws, scaled_weights


def count_families(draws: Draws) -> int:
    return int(draws.family_indices().max()) + 1


def thin(draws: Draws, groups: int, size: int, rng: np.random.Generator) -> Draws:
    """Deal the families into `groups`, and pick `size` rows from each by the sizes of their weights.

    A picked row keeps its sign and takes its group's mean weight. Groups share no draws, so they are the new families,
    and the spread between them holds the error of the old draws as well as that of the picking.
    """
    labels = draws.family_indices() % groups
    order = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    last = np.cumsum(counts) - 1
    sizes = scaled_weights(draws.log_weights)
    totals, cumulative = np.bincount(labels, sizes), np.cumsum(sizes[order])
    # Systematic resampling, in all groups at once.
    points = cumulative[last, None] - totals[:, None] * (np.arange(size) + 1 - rng.random((groups, 1))) / size
    found = np.searchsorted(cumulative, points, side="right").clip((last - counts + 1)[:, None], last[:, None])
    rows = order[found.ravel()]
    with np.errstate(divide="ignore"):
        log_means = np.log(totals / counts) + draws.log_weights.max()
    log_weights = np.where(sizes[rows] > 0, np.repeat(log_means, size), -np.inf)
    families = np.repeat(np.arange(groups), size) if size > 1 else None
    return Draws(draws.positions[rows], draws.energies[rows], log_weights, draws.signs[rows], families)
