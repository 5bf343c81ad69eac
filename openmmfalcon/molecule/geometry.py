"""Angles and handedness of NumPy positions, which have shape (..., N, 3)."""

from collections.abc import Sequence

import numpy as np


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def angle(x: np.ndarray, i: int, centre: int, k: int) -> np.ndarray:
    """The angle at `centre`, in radians."""
    cosine = (unit_vectors(x[..., i, :] - x[..., centre, :]) * unit_vectors(x[..., k, :] - x[..., centre, :])).sum(-1)
    return np.arccos(np.clip(cosine, -1, 1))


def dihedral(x: np.ndarray, atoms: Sequence[int]) -> np.ndarray:
    """The IUPAC dihedral in (−π, π]."""
    first, axis, last = (x[..., atoms[n + 1], :] - x[..., atoms[n], :] for n in range(3))
    near, far = np.cross(first, axis), np.cross(axis, last)
    return np.arctan2(np.sqrt(_dot(axis, axis)) * _dot(first, far), _dot(near, far))


def handedness(x: np.ndarray, centre: int, neighbours: Sequence[int]) -> np.ndarray:
    """The signed volume of a centre, with its bonds scaled to length one: about ±0.77 if tetrahedral, 0 if flat.

    For three neighbours it is e₀ · (e₁ × e₂). For four it is (e₁ − e₀) · ((e₂ − e₀) × (e₃ − e₀)) / 4.
    """
    bonds = unit_vectors(x[..., list(neighbours), :] - x[..., [centre], :])
    if len(neighbours) == 3:
        return np.linalg.det(bonds)
    return np.linalg.det(bonds[..., 1:, :] - bonds[..., :1, :]) / 4


def rotation(axis: np.ndarray, radians: float) -> np.ndarray:
    """The matrix R for which x @ R turns row vectors right-handedly about `axis`."""
    cross = np.cross(unit_vectors(axis), np.eye(3))
    return np.eye(3) + np.sin(radians) * cross + (1 - np.cos(radians)) * cross @ cross


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # Several times as fast as a sum over three elements.
    return np.einsum("...x,...x->...", a, b)
