"""Tabulated functions as expression nodes: table look-ups, and polynomials in the place within a cell."""

from collections.abc import Callable, Sequence

import numpy as np
import openmm

from openmmfalcon.energy.expression import Node, NoKernelError

_LARGEST_TABLE = 2**22  # indices are single-precision numbers, and a stage joins several tables


def tabulated(function: openmm.TabulatedFunction) -> Callable[..., Node]:
    """One of OpenMM's continuous or discrete functions of one to three arguments."""
    parameters = function.getFunctionParameters()
    if isinstance(function, openmm.Discrete1DFunction):
        return _discrete(np.array(parameters))
    if isinstance(function, openmm.Discrete2DFunction | openmm.Discrete3DFunction):
        return _discrete(np.reshape(parameters[-1], parameters[:-1], order="F"))
    # The sizes (left out in one dimension), the values, then two limits for each axis.
    start = next(i for i, parameter in enumerate(parameters) if np.ndim(parameter))
    values = np.reshape(parameters[start], parameters[:start] or -1, order="F")
    limits = np.reshape(parameters[start + 1 :], (-1, 2))
    periodic = function.getPeriodic()
    table = spline_table(values, periodic)

    def continuous(*arguments: Node) -> Node:
        fractions = [(x - float(low)) / float(high - low) for x, (low, high) in zip(arguments, limits, strict=True)]
        value = spline(table, 0.0, fractions, [size - 1 for size in values.shape], periodic)
        for fraction in [] if periodic else fractions:
            value = _within(fraction, 0.0, 1.0, value, 0.0)
        return value

    return continuous


def spline_table(values: np.ndarray, periodic: bool) -> np.ndarray:
    """Coefficients of the natural or periodic tensor-product cubic spline, flat, by (cell, power) along each axis."""
    from scipy.interpolate import CubicSpline

    if values.size * 4**values.ndim > _LARGEST_TABLE:
        raise NoKernelError("the table is too large")
    for axis in range(0, 2 * values.ndim, 2):
        size = values.shape[axis]
        if periodic:
            values = values.take(np.arange(size) % (size - 1), axis)
        fit = CubicSpline(np.arange(size), values, axis, bc_type="periodic" if periodic else "natural")
        values = np.moveaxis(fit.c, (1, 0), (axis, axis + 1))
    return values.ravel()


def spline(
    table: np.ndarray,
    start: float | np.ndarray,
    fractions: Sequence[Node],
    cells: Sequence[int | np.ndarray],
    periodic: bool,
) -> Node:
    """The spline whose coefficients begin at `table[start]`, at these fractions of each axis's range."""
    index = fractions[0].graph.wrap(0.0)
    axes = []
    for fraction, count in zip(fractions, cells, strict=True):
        place = (fraction - fraction.apply("floor") if periodic else fraction) * count
        cell = place.apply("floor").apply("min", count - 1)
        index = (index * count + cell) * 4
        axes.append((place - cell, 4 * count))
    corner = (index + start).opaque()

    def polynomial(axis: int, offset: int | np.ndarray) -> Node:
        if axis == len(axes):
            return (corner + offset).lookup(table)
        within, stride = axes[axis]
        value = polynomial(axis + 1, offset * stride)
        for power in range(1, 4):
            value = value * within + polynomial(axis + 1, offset * stride + power)
        return value

    return polynomial(0, 0)


def _discrete(values: np.ndarray) -> Callable[..., Node]:
    if values.size > _LARGEST_TABLE:
        raise NoKernelError("the table is too large")
    table = values.ravel()

    def discrete(*arguments: Node) -> Node:
        index = arguments[0].graph.wrap(0.0)
        for x, size in zip(arguments, values.shape, strict=True):
            # Arguments out of range take the nearest entry.
            index = index * size + (x + 0.5).apply("floor").apply("max", 0.0).apply("min", size - 1)
        return index.lookup(table)

    return discrete


def _within(x: Node, low: float, high: float, inside: Node, outside: float) -> Node:
    return (x - low).apply("min", high - x).apply("if_nonnegative", inside, outside)
