"""Networks for the average velocity u(x, s, t) between the times s and t."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from openmmfalcon.flow.parameters import uniform_parameter, zero_parameter

_TIME_FEATURES = 6
_TANGENTS_IN_CACHE = 2**18


class Network(Protocol):
    """x has shape (B, d), and s and t have shape (B,) or (). To be scripted, it must also be an `nn.Module`."""

    def __call__(self, x: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """u, of shape (B, d)."""

    def with_jacobian(self, x: Tensor, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """u, and ∂uᵢ/∂xⱼ at [b, i, j]."""

    def rescale(self, factor: float) -> None:
        """Multiply u by `factor`, in place."""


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


def _time_features(s: Tensor, t: Tensor) -> Tensor:
    """The first three Chebyshev polynomials of each time, of shape (B, 6) or (1, 6)."""
    first = 2 * torch.stack(torch.broadcast_tensors(s, t), -1).view(-1, 2) - 1
    second = 2 * first * first - 1
    return torch.cat([first, second, first * (2 * second - 1)], -1)


def _by_angle(waves: Tensor, weight: Tensor) -> Tensor:
    """Σₖ waves[b, k, j] weight[k, j, w] at [j, b, w]."""
    return torch.bmm(waves.permute(2, 0, 1).contiguous(), weight.transpose(0, 1))


class TorusNetwork(nn.Module):
    """uᵢ = Σₖ (bᵢₖ cos kxᵢ − aᵢₖ sin kxᵢ) / k for k = 1 … `harmonics`. It starts at u = 0.

    The coefficients come from a residual MLP with `depth` hidden layers, which sees s, t and the waves cos(kx) / k and
    sin(kx) / k of every angle. A coupling between two angles is then linear in the MLP's inputs, and is learned far
    sooner than by an MLP that gives u itself. Each harmonic has gains that depend on the times, since high ones
    arise late.
    """

    orders: Tensor

    def __init__(self, dimension: int, width: int, depth: int, harmonics: int, generator: torch.Generator) -> None:
        super().__init__()
        waves = 2 * harmonics * dimension
        self.register_buffer("orders", torch.arange(1, harmonics + 1, dtype=torch.float32).repeat(2), persistent=False)
        self.embed = _random_affine(waves, width, generator)
        self.time_shift = uniform_parameter((_TIME_FEATURES, width), _TIME_FEATURES, generator)
        self.hidden = nn.ModuleList(_random_affine(width, width, generator) for _ in range(depth - 1))
        self.time_gains = zero_parameter((_TIME_FEATURES, width + 2 * harmonics))
        self.head = _Affine(zero_parameter((width, waves)), zero_parameter((waves,)))
        self._gain_sizes = [harmonics, width, harmonics]
        self._rows_in_cache = max(16, _TANGENTS_IN_CACHE // max(1, dimension * width))

    def forward(self, x: Tensor, s: Tensor, t: Tensor) -> Tensor:
        shift, inward, gain, outward = self._timing(_time_features(s, t).to(x))
        waves, turned = self._waves(x)
        h = silu(self.embed((waves * inward).flatten(1)) + shift)
        for layer in self.hidden:
            h = h + silu(layer(h))
        return (self.head(h * gain).view_as(turned) * (turned * outward)).sum(1)

    def with_jacobian(self, x: Tensor, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        features = _time_features(s, t).to(x)
        rows = self._rows_in_cache if x.is_cpu else max(1, x.shape[0])
        parts = [
            self._carry_tangents(chunk, features if features.shape[0] == 1 else features[i * rows : (i + 1) * rows])
            for i, chunk in enumerate(x.split(rows))
        ]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])

    def rescale(self, factor: float) -> None:
        with torch.no_grad():
            for parameter in self.head.parameters():
                parameter.mul_(factor)

    def _timing(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The first layer's shift, and the gains on the input waves, the last layer and the output waves."""
        inward, gain, outward = (1 + features @ self.time_gains).split(self._gain_sizes, 1)
        inward, outward = inward.repeat(1, 2) / self.orders, outward.repeat(1, 2) / self.orders
        return features @ self.time_shift, inward[:, :, None], gain, outward[:, :, None]

    def _waves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(cos kx, sin kx) and (−sin kx, cos kx), each of shape (B, 2 · harmonics, d)."""
        phases = x[:, None, :] * self.orders[: self._gain_sizes[0], None]
        cos, sin = phases.cos(), phases.sin()
        return torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)

    def _carry_tangents(self, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, with ∂h/∂xⱼ at tangents[j]. An angle touches only its own waves, which makes both ends cheap."""
        shift, inward, gain, outward = self._timing(features)
        waves, turned = self._waves(x)
        orders, basis = self.orders[:, None], turned * outward
        count, d, width = waves.shape[1], x.shape[1], shift.shape[1]

        h, slope = _silu_with_slope(self.embed((waves * inward).flatten(1)) + shift)
        tangents = _by_angle(turned * (inward * orders), self.embed.weight.view(count, d, width)).mul_(slope)
        for layer in self.hidden:
            change, slope = _silu_with_slope(layer(h))
            h = h + change
            tangents = torch.addcmul(tangents, tangents @ layer.weight, slope)  # type: ignore[operator]
        coefficients = self.head(h * gain).view_as(turned)

        du_dh = _by_angle(basis, self.head.weight.t().contiguous().view(count, d, width)).mul_(gain)
        jacobian = torch.bmm(du_dh.transpose(0, 1), tangents.permute(1, 2, 0))
        jacobian.diagonal(0, 1, 2).sub_((coefficients * waves * (outward * orders)).sum(1))
        return (coefficients * basis).sum(1), jacobian
