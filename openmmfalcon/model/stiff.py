"""The stiff stage: an exactly invertible map from normal noise to bonds, angles and offsets, given the torsions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from openmmfalcon.flow.parameters import uniform_parameter, zero_parameter
from openmmfalcon.model.warp import INPUT_HARMONICS, torsion_features

_BOTTLENECK = 48


class Conditioning(NamedTuple):
    """What the torsions decide: the mean (n, B), and each coordinate's couplings and log width (n, m + 1, B)."""

    mean: Tensor
    local: Tensor


class StiffStage(nn.Module):
    """Maps noise ε to whitened coordinates y. The stiff coordinates are centre + cholesky · y.

        y = μ(θ) + (I + M) ξ,    ξ_i = ε_i exp(s_i) + Σ_j c_ij ξ_j,    (c_i, s_i) = a_i(θ) + Q_i ξ_near(i)

    M is strictly lower triangular, and near(i) lists a few nearby coordinates of earlier levels. The quadratic terms
    follow the curvature of the redundant angles at a centre and of ring closures.
    """

    def __init__(
        self, n_soft: int, level_sizes: list[int], near: list[list[int]], width: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        n, m = len(near), len(near[0])
        features = 2 * INPUT_HARMONICS * n_soft
        self.level_sizes = level_sizes
        # Row 0 of the padded ξ is zero, and stands in where a coordinate has too few neighbours (−1).
        self.near = nn.Buffer(torch.tensor(near) + 1, persistent=False)
        self.centre = nn.Buffer(torch.zeros(n, 1))
        self.cholesky = nn.Buffer(torch.eye(n))
        self.first_weight = uniform_parameter((width, features), features // 4, generator)
        self.first_bias = uniform_parameter((width, 1), 2, generator)
        self.second_weight = uniform_parameter((width, width), width, generator)
        self.second_bias = uniform_parameter((width, 1), width, generator)
        self.narrow_weight = uniform_parameter((_BOTTLENECK, width + features), (width + features) // 2, generator)
        self.mean_weight = zero_parameter((n, width + features))
        self.mean_bias = zero_parameter((n, 1))
        self.local_weight = zero_parameter((n * (m + 1), _BOTTLENECK))
        self.local_bias = zero_parameter((n * (m + 1), 1))
        self.quadratic = zero_parameter((n, m + 1, m))
        self.mixing = zero_parameter((n, n))

    def condition(self, torsions: Tensor) -> Conditioning:
        """Evaluate the networks of torsions (d, B)."""
        features = torsion_features(torsions)
        hidden = silu(torch.addmm(self.first_bias, self.first_weight, features))
        hidden = hidden + silu(torch.addmm(self.second_bias, self.second_weight, hidden))
        hidden = torch.cat([hidden, features])
        # The small factors give the couplings, which are many and weak, a lower learning rate than the means.
        local = torch.addmm(self.local_bias, self.local_weight, self.narrow_weight @ hidden, beta=0.3, alpha=0.05)
        mean = torch.addmm(self.mean_bias, self.mean_weight, hidden, alpha=0.5)
        return Conditioning(mean, local.view(self.near.shape[0], -1, torsions.shape[1]))

    def forward(self, noise: Tensor, given: Conditioning) -> tuple[Tensor, Tensor]:
        """y (n, B) from ε (n, B), and ln q(y | θ) (B,)."""
        residuals = torch.zeros_like(noise[:1])
        log_density = _log_normal(noise)
        start = 0
        for level_noise in noise.split(self.level_sizes):
            stop = start + level_noise.shape[0]
            shift, log_width = self._shift_and_log_width(residuals, given.local, start, stop)
            residuals = torch.cat([residuals, shift.addcmul(level_noise, log_width.exp())])
            log_density = log_density - log_width.sum(0)
            start = stop
        return torch.addmm(given.mean, self._mixing(), residuals[1:]), log_density

    def inverse(self, whitened: Tensor, given: Conditioning) -> tuple[Tensor, Tensor]:
        """ε (n, B) from y (n, B), and ln q(y | θ) (B,)."""
        residuals = torch.linalg.solve_triangular(
            self._mixing().T, (whitened - given.mean).T, upper=True, left=False, unitriangular=True
        ).T
        padded = torch.cat([torch.zeros_like(residuals[:1]), residuals])
        shift, log_width = self._shift_and_log_width(padded, given.local, 0, len(residuals))
        noise = (residuals - shift) * (-log_width).exp()
        return noise, _log_normal(noise) - log_width.sum(0)

    def _mixing(self) -> Tensor:
        identity = torch.eye(self.mixing.shape[0], dtype=self.mixing.dtype, device=self.mixing.device)
        return identity + 0.1 * self.mixing.tril(-1)

    def _shift_and_log_width(self, padded: Tensor, local: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        near = padded.index_select(0, self.near[start:stop].flatten()).view(stop - start, -1, padded.shape[1])
        terms = torch.baddbmm(local[start:stop], self.quadratic[start:stop], near, alpha=0.2)
        couplings, log_width = terms.split([near.shape[1], 1], 1)
        return (couplings * near).sum(1), log_width[:, 0].tanh() * 1.5


def _log_normal(noise: Tensor) -> Tensor:
    return noise.square().sum(0) / -2 - 0.9189385332046727 * noise.shape[0]
