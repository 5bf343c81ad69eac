"""The stiff stage: an exactly invertible map from normal noise to bonds, angles and offsets, given the torsions."""

import math

import torch
from torch import Tensor, nn

from openmmfalcon.flow.parameters import zero_parameter
from openmmfalcon.model.conditioner import Conditioner, Conditioning
from openmmfalcon.model.design import Design
from openmmfalcon.model.walls import release, squeeze


class StiffStage(nn.Module):
    """Maps noise ε to whitened coordinates y. The stiff coordinates are centre + cholesky · y.

        y = μ(θ) + (I + M) ξ,    ξ_i = η_i exp(s_i) + Σ_j c_ij ξ_j,    (c_i, s_i) = a_i(θ) + Q_i ξ_near(i)

    η is ε squeezed by the walls, M is strictly lower triangular, and near(i) lists a few nearby coordinates of earlier
    levels. The quadratic terms follow the curvature of the redundant angles at a centre and of ring closures.
    """

    def __init__(self, design: Design, generator: torch.Generator) -> None:
        super().__init__()
        n, m = len(design.near), len(design.near[0])
        self.level_sizes = design.level_sizes
        # Row 0 of the padded ξ is zero, and stands in where a coordinate has too few neighbours.
        self.near = nn.Buffer(torch.tensor(design.near) + 1, persistent=False)
        self.centre = nn.Buffer(torch.zeros(n, 1))
        self.cholesky = nn.Buffer(torch.eye(n))
        self.condition = Conditioner(design, generator)
        self.quadratic = zero_parameter((n, m + 1, m))
        self.mixing = zero_parameter((n, n))

    def forward(self, noise: Tensor, given: Conditioning) -> tuple[Tensor, Tensor]:
        """y (n, B) from ε (n, B), and ln q(y | θ) (B,)."""
        residuals = torch.zeros_like(noise[:1])
        squeezed, log_density = squeeze(noise, given.wall_directions, given.wall_curves)
        log_density = log_density + _log_normal(noise)
        start = 0
        for level_noise in squeezed.split(self.level_sizes):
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
        noise, log_density = release((residuals - shift) * (-log_width).exp(), given.wall_directions, given.wall_curves)
        return noise, log_density + _log_normal(noise) - log_width.sum(0)

    def whiten(self, coordinates: Tensor) -> Tensor:
        """y (n, B) from stiff coordinates (n, B), whose dihedrals may be off by a turn."""
        offsets = (coordinates - self.centre + math.pi) % math.tau - math.pi
        return torch.linalg.solve_triangular(self.cholesky, offsets, upper=False)

    def _mixing(self) -> Tensor:
        identity = torch.eye(self.mixing.shape[0], dtype=self.mixing.dtype, device=self.mixing.device)
        return identity + 0.1 * self.mixing.tril(-1)

    def _shift_and_log_width(self, padded: Tensor, local: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        near = padded.index_select(0, self.near[start:stop].flatten()).view(stop - start, -1, padded.shape[1])
        terms = torch.baddbmm(local[start:stop], self.quadratic[start:stop], near, alpha=0.2)
        couplings, log_width = terms.split([near.shape[1], 1], 1)
        return (couplings * near).sum(1), log_width[:, 0].tanh() * 1.5


def _log_normal(noise: Tensor) -> Tensor:
    return noise.square().sum(0) / -2 - math.log(2 * math.pi) / 2 * noise.shape[0]
