"""Parameters drawn from a given generator; the constructors in `torch.nn` would use torch's global one."""

import torch
from torch import nn


def uniform_parameter(shape: tuple[int, ...], fan_in: float, generator: torch.Generator) -> nn.Parameter:
    """A float32 parameter, uniform on ±1/√fan_in as in `nn.Linear`."""
    bound = max(fan_in, 1) ** -0.5
    return nn.Parameter(torch.empty(shape, dtype=torch.float32).uniform_(-bound, bound, generator=generator))


def zero_parameter(shape: tuple[int, ...]) -> nn.Parameter:
    """A float32 parameter of zeros, for a last layer that should start by doing nothing."""
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32))
