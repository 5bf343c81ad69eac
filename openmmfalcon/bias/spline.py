"""The periodic cubic spline through a table of d torsions, as sums of B-splines."""

import math

import numpy as np

# Rows go with 1, t, t², t³, where t is the position within a cell. Columns are the four B-splines that reach it.
_BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


def interpolate(table: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Values (F,) at angles (d, F)."""
    from scipy.ndimage import map_coordinates

    return map_coordinates(table, (angles + math.pi) * (len(table) / math.tau), order=3, mode="grid-wrap")


def coefficients(table: np.ndarray) -> np.ndarray:
    """Padded so that those of the cell starting at node i are [i : i + 4], for i from 0 to the number of nodes."""
    from scipy.ndimage import spline_filter

    return np.pad(spline_filter(table, order=3, mode="grid-wrap"), (1, 3), mode="wrap")


def basis(nodes: int) -> np.ndarray:
    """(4, 8): times (1, t, t², t³), it gives the four B-splines and their slopes per radian, as (4, 2) flattened."""
    slopes = np.diag([1.0, 2.0, 3.0], 1) @ _BASIS * (nodes / math.tau)
    return np.stack([_BASIS, slopes], axis=2).reshape(4, 8)
