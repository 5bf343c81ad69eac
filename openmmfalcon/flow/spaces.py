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


class Euclidean(nn.Module):
    """`dimension` real numbers, with the standard normal base."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.dimension = dimension

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        return torch.randn(n, self.dimension, generator=generator, dtype=torch.float32, device=generator.device)

    def mirror(self, z: Tensor, data: Tensor) -> Tensor:
        return -z

    def log_density(self, z: Tensor) -> Tensor:
        return -(z.square().sum(1) + self.dimension * math.log(2 * math.pi)) / 2

    def displacement(self, start: Tensor, end: Tensor) -> Tensor:
        return end - start

    def wrap(self, x: Tensor) -> Tensor:
        return x


class CentredPoints(nn.Module):
    """Orthonormal coordinates (B, 3N − 3) for N points in space whose mean is zero.

    They are N − 1 vectors, which rotate as the points do. `basis` (N, N − 1) is Helmert's.
    """

    def __init__(self, n_points: int) -> None:
        super().__init__()
        self.dimension = 3 * n_points - 3
        basis = torch.ones(n_points, n_points - 1, dtype=torch.float64).triu()
        basis.diagonal(-1).sub_(torch.arange(1, n_points))
        self.basis = nn.Buffer(nn.functional.normalize(basis, dim=0).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """The points (B, N, 3)."""
        return self.basis @ x.unflatten(1, [-1, 3])

    def coordinates(self, points: Tensor) -> Tensor:
        """The coordinates of `points` (B, N, 3), less their mean."""
        return (self.basis.T @ points).flatten(1)


def randomly_rotated(x: Tensor, generator: torch.Generator) -> Tensor:
    """Each row of `x` (B, 3M) is M vectors, which are turned together by a uniformly random rotation."""
    quaternion = nn.functional.normalize(x.new_empty(len(x), 1, 4).normal_(generator=generator), dim=2)
    vectors, axis = x.unflatten(1, (-1, 3)), quaternion[..., 1:]
    swing = 2 * torch.linalg.cross(axis, vectors)
    return (vectors + quaternion[..., :1] * swing + torch.linalg.cross(axis, swing)).flatten(1)
