"""Arguments that are a bare number or a Quantity."""

from typing import Any

from openmm import unit

from openmmfalcon import arguments


def bare(value: Any, units: unit.Unit) -> Any:
    """A Quantity that can be put in `units` as a number of them, and anything else as it is."""
    return value.value_in_unit(units) if unit.is_quantity(value) and value.unit.is_compatible(units) else value


def seconds(value: Any, name: str) -> float:
    """A positive time in seconds."""
    return arguments.real_number(bare(value, unit.second), name, "a positive number of seconds")
