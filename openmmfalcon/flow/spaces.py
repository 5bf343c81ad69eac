"""The spaces that a flow map moves in. Points have shape (B, d)."""

import math
from typing import Protocol

import torch
from torch import Tensor, nn


class Space(Protocol):
    """A flat space with a base distribution p₀. To be scripted, it must also be an `nn.Module`."""

    dimension: int

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """`n` draws from p₀, on the generator's device."""

    def mirror(self, z: Tensor, data: Tensor) -> Tensor:
        """The antithetic partners of base draws `z` that are paired with `data`. They too follow p₀."""

    def log_density(self, z: Tensor) -> Tensor:
        """ln p₀(z), of shape (B,)."""

    def displacement(self, start: Tensor, end: Tensor) -> Tensor:
        """The shortest vector from `start` to `end`."""

    def wrap(self, x: Tensor) -> Tensor:
        """The standard coordinates of the point `x`."""


class Torus(nn.Module):
    """`dimension` angles in [−π, π], with the uniform base p₀ = (2π)^−d."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.dimension = dimension

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        z = torch.empty(n, self.dimension, dtype=torch.float32, device=generator.device)
        return z.uniform_(-math.pi, math.pi, generator=generator)

    def mirror(self, z: Tensor, data: Tensor) -> Tensor:
        return self.wrap(2 * data - z)

    def log_density(self, z: Tensor) -> Tensor:
        return z.new_full([z.shape[0]], -self.dimension * math.log(2 * math.pi))

    def displacement(self, start: Tensor, end: Tensor) -> Tensor:
        return self.wrap(end - start)

    def wrap(self, x: Tensor) -> Tensor:
        return x - 2 * math.pi * torch.round(x.detach() / (2 * math.pi))
