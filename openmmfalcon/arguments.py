"""Checks on the arguments that users pass."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from openmmfalcon.errors import FalconError
from openmmfalcon.machine import free_memory


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """`value` as an int. A float such as 1e5 is taken if it is whole."""
    is_whole = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
    if isinstance(value, bool) or not is_whole or value < least:
        raise FalconError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def real_number(
    value: Any,
    name: str,
    expected: str = "a positive number",
    fits: Callable[[float], bool] = lambda number: 0 < number < math.inf,
) -> float:
    """`value` as a float, if it `fits`. `expected` says in words what does."""
    if isinstance(value, bool) or not isinstance(value, Real) or not fits(float(value)):
        raise FalconError(f"{name} must be {expected}, not {value!r}.")
    return float(value)


def check_choice(value: Any, name: str, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise FalconError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def check_file_can_be_made(file: Path) -> None:
    """Catch a mistyped path before the work that leads up to writing it."""
    if file.is_dir() or not file.parent.is_dir():
        raise FalconError(f"Cannot write to {file}. Name a file in a folder that exists.")


def check_fits_in_memory(n: int, n_particles: int) -> None:
    """Refuse an ensemble that the free memory cannot hold, along with the working arrays of an estimate."""
    needed, free = n * (12 * n_particles + 80), free_memory()
    if needed > free:
        raise FalconError(
            f"{n:,} conformations need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free. "
            f"Draw at most {n * free // needed:,} at a time."
        )
