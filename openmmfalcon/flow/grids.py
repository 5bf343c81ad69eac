"""Time grids 0 = t₀ < … < t_N = 1, running from noise to data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from openmmfalcon import arguments
from openmmfalcon.errors import FalconError

_SMALLEST_NOISE = 1e-3
_EDM_POWER = 7
_MOST_STEPS = 10_000

# Each takes f = i / N to a noise level that falls from 1 to 0, or nearly.
_NOISE_LEVELS: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": lambda f: 1 - f,
    "edm": lambda f: (1 + f * (_SMALLEST_NOISE ** (1 / _EDM_POWER) - 1)) ** _EDM_POWER,
    "cosine": lambda f: 1 - torch.sin(math.pi / 2 * f),
    "geometric": lambda f: _SMALLEST_NOISE**f,
    "chebyshev": lambda f: (1 + torch.cos(math.pi * f)) / 2,
}
GRID_KINDS = tuple(_NOISE_LEVELS)


def time_grid(steps: int, kind: str = "uniform") -> Tensor:
    """The `steps` + 1 times of `steps` jumps, in float32.

    "edm" (Karras et al. 2022, ρ = 7, σ from 1 to 10⁻³), "geometric" (the same range) and "cosine" take their short
    jumps near the data; "chebyshev" takes them at both ends.
    """
    arguments.check_choice(kind, "grid", GRID_KINDS)
    steps = arguments.whole_number(steps, "steps")
    if steps > _MOST_STEPS:
        raise FalconError(f"steps must be at most {_MOST_STEPS:,}, not {steps:,}.")
    times = 1 - _NOISE_LEVELS[kind](torch.linspace(0, 1, steps + 1, dtype=torch.float64))
    return (times / times[-1]).float()
