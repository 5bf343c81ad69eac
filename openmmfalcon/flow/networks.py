"""Networks for the average velocity u(x, s, t) between the times s and t."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from openmmfalcon.flow.parameters import uniform_parameter, zero_parameter


class Network(Protocol):
    """x has shape (B, d), and s and t have shape (B,) or (). To be scripted, it must also be an `nn.Module`."""

    def __call__(self, x: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """u, of shape (B, d)."""

    def with_jacobian(self, x: Tensor, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """u, and ∂uᵢ/∂xⱼ at [b, i, j]."""


class _Affine(nn.Module):
    """h ↦ h W + b, with W of shape (inputs, outputs)."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, h: Tensor) -> Tensor:
        return torch.addmm(self.bias, h, self.weight)


def _random_affine(inputs: int, outputs: int, generator: torch.Generator) -> _Affine:
    return _Affine(
        uniform_parameter((inputs, outputs), inputs, generator), uniform_parameter((outputs,), inputs, generator)
    )


def _silu_with_slope(a: Tensor) -> tuple[Tensor, Tensor]:
    gate = torch.sigmoid(a)
    h = a * gate
    return h, torch.addcmul(gate, h, 1 - gate)


class TorusNetwork(nn.Module):
    """A periodic MLP with `depth` hidden layers, on cos kx and sin kx for k = 1 … `harmonics`. It starts at u = 0."""

    orders: Tensor

    def __init__(self, dimension: int, width: int, depth: int, harmonics: int, generator: torch.Generator) -> None:
        super().__init__()
        self.register_buffer("orders", torch.arange(1, harmonics + 1, dtype=torch.float32), persistent=False)
        self.embed = _random_affine(2 * harmonics * dimension, width, generator)
        self.clock = uniform_parameter((2, width), 2, generator)
        self.hidden = nn.ModuleList(_random_affine(width, width, generator) for _ in range(depth - 1))
        self.head = _Affine(zero_parameter((width, dimension)), zero_parameter((dimension,)))

    def forward(self, x: Tensor, s: Tensor, t: Tensor) -> Tensor:
        phases = x[:, None, :] * self.orders[:, None]
        h = silu(self.embed(torch.cat([phases.cos(), phases.sin()], 1).flatten(1)) + self._times(s, t))
        for layer in self.hidden:
            h = silu(layer(h))
        return self.head(h)

    def with_jacobian(self, x: Tensor, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        n, d = x.shape
        orders = self.orders[:, None]
        phases = x[:, None, :] * orders
        cos, sin = phases.cos(), phases.sin()
        h, slope = _silu_with_slope(self.embed(torch.cat([cos, sin], 1).flatten(1)) + self._times(s, t))
        rates = torch.cat([-orders * sin, orders * cos], 1).permute(2, 0, 1).contiguous()
        tangents = torch.bmm(rates, self.embed.weight.view(rates.shape[2], d, h.shape[1]).transpose(0, 1)).mul_(slope)
        for layer in self.hidden:
            h, slope = _silu_with_slope(layer(h))
            tangents = (tangents @ layer.weight).mul_(slope)
        return self.head(h), (tangents @ self.head.weight).permute(1, 2, 0)

    def _times(self, s: Tensor, t: Tensor) -> Tensor:
        return (2 * torch.stack(torch.broadcast_tensors(s, t), -1) - 1).to(self.clock) @ self.clock
