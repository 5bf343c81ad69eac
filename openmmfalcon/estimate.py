"""A result with its standard error, and the units round it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from openmm import unit

from openmmfalcon.errors import FalconError


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A value and one standard error: both floats, arrays or Quantities."""

    value: Any
    error: Any

    def __str__(self) -> str:
        (value, units), (error, _) = split_units(self.value), split_units(self.error)
        suffix = "" if units is None else f" {units.get_symbol()}"
        if value.ndim == 0:
            return _plus_minus(float(value), float(error)) + suffix
        formatter: Any = {"int": lambda i: _plus_minus(value.flat[i], error.flat[i])}
        return np.array2string(np.arange(value.size).reshape(value.shape), separator=", ", formatter=formatter) + suffix

    def __repr__(self) -> str:
        return f"Estimate({self})"


def thermal_energy(temperature: float) -> unit.Quantity:
    """kT in kJ/mol, at `temperature` K."""
    return (unit.MOLAR_GAS_CONSTANT_R * temperature * unit.kelvin).in_units_of(unit.kilojoule_per_mole)


def in_kj_per_mol(value: Any, error: Any, temperature: float) -> Estimate:
    """An Estimate from numbers or arrays in kT, at `temperature` K."""
    kt = thermal_energy(temperature)
    return Estimate(*(unit.Quantity(each * kt._value, kt.unit) for each in (value, error)))


def split_units(values: Any) -> tuple[np.ndarray, unit.Unit | None]:
    """An array and its unit, from an array, a Quantity or a list of Quantities."""
    units = None
    try:
        if isinstance(values, list | tuple) and values and unit.is_quantity(values[0]):
            units = values[0].unit
            values = [value.value_in_unit(units) for value in values]
        elif unit.is_quantity(values):
            # value_in_unit would copy the array.
            values, units = values._value, values.unit
        array = np.asarray(values)
    except (AttributeError, TypeError, ValueError) as error:
        raise FalconError(f"Values must make one array, with one unit for all or none ({error}).") from error
    if np.ma.is_masked(values):
        raise FalconError(
            "Every draw counts, so values cannot be masked out. For an average within a state, use "
            "derive(lambda total, share: total / share, np.where(state, values, 0), state)."
        )
    return array, units


def with_units(value: Any, units: unit.Unit | None) -> Any:
    """The inverse of `split_units`."""
    return value if units is None else unit.Quantity(value, units)


def _plus_minus(value: float, error: float) -> str:
    """Both numbers, to the error's second significant digit."""
    if not 0 < error < math.inf:
        return f"{value:g} ± {error:g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"
