"""An exactly invertible map of the torus that gives each torsion its wells, given the torsions before it."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from openmmfalcon.flow.parameters import uniform_parameter, zero_parameter
from openmmfalcon.model.design import Design

INPUT_HARMONICS = 3
_OUTPUT_HARMONICS = 16
_KNOTS = 64
_UNIFORM_SHARE = 0.01


def torsion_features(torsions: Tensor, harmonics: int = INPUT_HARMONICS) -> Tensor:
    """cos kθ and sin kθ of torsions (d, B), grouped by torsion: (2 · harmonics · d, B)."""
    phases = torsions[:, None] * torch.arange(1, harmonics + 1, device=torsions.device)[:, None]
    return torch.cat([phases.cos(), phases.sin()], 1).flatten(0, 1)


class TorsionWarp(nn.Module):
    """θ_i = F_i⁻¹(y_i | θ_1 … θ_{i−1}), where F_i is the distribution function of a learned density on the circle.

    A network for each torsion gives the Fourier coefficients of its log density. The density is taken at knots and
    joined by straight lines, so F_i is inverted in closed form. A small uniform share is mixed in, so that no value
    of any torsion is ever left out.
    """

    def __init__(self, design: Design, generator: torch.Generator) -> None:
        super().__init__()
        dimension, width, depth = len(design.influence), design.warp_width, design.warp_depth
        self.features_each = 2 * INPUT_HARMONICS
        self.uniform_share = _UNIFORM_SHARE / max(dimension, 2)
        features = self.features_each * dimension
        influence = torch.tensor([row + [0.0] * (dimension - len(row)) for row in design.influence])
        visible = influence.view(dimension, 1, dimension).repeat_interleave(self.features_each, 2)
        self.mask = nn.Buffer(visible / visible.square().sum(2, keepdim=True).clamp_min(1) ** 0.25, persistent=False)
        gain = torch.arange(1, _OUTPUT_HARMONICS + 1).pow(-0.5).repeat(2)
        self.gain = nn.Buffer(gain, persistent=False)
        self.knots = nn.Buffer(torch.linspace(-math.pi, math.pi, _KNOTS + 1).repeat(dimension, 1))
        self.first_weight = uniform_parameter((dimension, width, features), 2, generator)
        self.first_bias = uniform_parameter((dimension, width, 1), 2, generator)
        self.hidden_weight = uniform_parameter((depth - 1, dimension, width, width), width, generator)
        self.hidden_bias = uniform_parameter((depth - 1, dimension, width, 1), width, generator)
        self.last_weight = zero_parameter((dimension, len(gain), width))
        self.last_bias = zero_parameter((dimension, len(gain), 1))

    def forward(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Torsions (d, B) in [−π, π] from levels y (d, B) in [0, 1], and their log density (B,) if y is uniform."""
        dimension, batch = levels.shape
        torsions = torch.empty_like(levels)
        densities = torch.empty_like(levels)
        features = levels.new_empty(self.features_each * dimension, batch)
        first_weight = self.first_weight * self.mask
        basis, running, spans = self._quadrature()
        for i in range(dimension):
            known = self.features_each * i
            first = torch.addmm(self.first_bias[i], first_weight[i, :, :known], features[:known])
            masses = self._logits(first[None], basis, spans, i, i + 1)[0].softmax(0)
            masses = masses.mul_(1 - self.uniform_share).add_(spans[i] * (self.uniform_share / (2 * math.pi)))
            excess = torch.addmm(levels[i], running[i], masses, alpha=-1)
            below = (excess[1:-1].sign().sum(0) + (excess.shape[0] - 2)).div(2).long()
            ends = torch.stack([below, below + 1])
            left, right = (masses.gather(0, ends) / spans[i].take(ends)).unbind()
            start, stop = self.knots[i].take(ends).unbind()
            area = (left + right) * (stop - start) / 2
            # Rounding in the cumulative sum must not carry a point past its bin.
            share = (excess.gather(0, ends[:1])[0] / area).clamp(0, 1)
            densities[i] = torch.lerp(left.square(), right.square(), share).sqrt()
            torsions[i] = start + 2 * share * area / (left + densities[i])
            features[known : known + self.features_each] = torsion_features(torsions[i : i + 1])
        return torsions, densities.log().sum(0)

    def log_density(self, torsions: Tensor) -> Tensor:
        """The log density (B,) at torsions (d, B) in [−π, π]."""
        return self.with_uniform_share(self.learned_log_densities(torsions))

    def learned_log_densities(self, torsions: Tensor) -> Tensor:
        """Each torsion's conditional log density (d, B) without the uniform share, all in one pass."""
        first = torch.addmm(
            self.first_bias.flatten(0, 1), (self.first_weight * self.mask).flatten(0, 1), torsion_features(torsions)
        )
        basis, _, spans = self._quadrature()
        logs = self._logits(first.unflatten(0, self.first_bias.shape[:2]), basis, spans, 0, len(torsions)).log_softmax(
            1
        )
        below = torch.searchsorted(self.knots[:, 1:-1].contiguous(), torsions.contiguous())
        ends = torch.stack([below, below + 1], 1)
        start, stop = self.knots.gather(1, below), self.knots.gather(1, below + 1)
        share = ((torsions - start) / (stop - start)).clamp(0, 1)
        factors = torch.stack([1 - share, share], 1) / spans.expand_as(logs).gather(1, ends)
        return torch.logaddexp(*(logs.gather(1, ends) + factors.log()).unbind(1))

    def with_uniform_share(self, learned: Tensor) -> Tensor:
        """The log density (B,) from `learned_log_densities`."""
        return (learned.exp() * (1 - self.uniform_share) + self.uniform_share / math.tau).log().sum(0)

    def place_knots(self, torsions: Tensor) -> None:
        """Crowd the knots where `torsions` (d, B) lie. The Fourier coefficients keep their meaning."""
        bins = 4 * _KNOTS
        for knots, values in zip(self.knots, torsions, strict=True):
            counts = values.histc(bins, -math.pi, math.pi)
            crowding = torch.stack([counts.roll(shift) for shift in range(-3, 4)]).sum(0).sqrt()
            crowding += crowding.mean() / 3
            cumulative = torch.cat([crowding.new_zeros(1), crowding.cumsum(0)])
            wanted = torch.linspace(0, float(cumulative[-1]), _KNOTS + 1, device=knots.device)[1:-1]
            below = torch.searchsorted(cumulative, wanted) - 1
            knots[1:-1] = (below + (wanted - cumulative[below]) / crowding[below]) * (math.tau / bins) - math.pi

    def _quadrature(self) -> tuple[Tensor, Tensor, Tensor]:
        """For K knots: the Fourier modes at them (d, K, modes), the matrices (d, K, K) that take knots' masses to the
        distribution function, and the trapezoid weights (d, K, 1) that take densities to masses."""
        dimension, knots = self.knots.shape
        modes = torsion_features(self.knots, self.gain.shape[0] // 2).view(dimension, self.gain.shape[0], knots)
        before = self.knots.diff(prepend=self.knots[:, :1]) / 2
        spans = before + before.roll(-1, 1)
        running = self.knots.new_ones(knots, knots).tril(-1) + torch.diag_embed(before / spans)
        return modes.transpose(1, 2) * self.gain, running, spans[:, :, None]

    def _logits(self, first: Tensor, basis: Tensor, spans: Tensor, start: int, stop: int) -> Tensor:
        """Logits (·, K, B) of the learned masses at the knots of torsions start to stop, from their first layers."""
        hidden = silu(first)
        for layer in range(self.hidden_weight.shape[0]):
            weight, bias = self.hidden_weight[layer, start:stop], self.hidden_bias[layer, start:stop]
            hidden = hidden + silu(torch.baddbmm(bias, weight, hidden))
        modes = basis[start:stop]
        bias = torch.baddbmm(spans[start:stop].log(), modes, self.last_bias[start:stop])
        return torch.baddbmm(bias, modes @ self.last_weight[start:stop], hidden)
