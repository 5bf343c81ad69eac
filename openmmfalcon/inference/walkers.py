"""Monte Carlo walkers that cross barriers by redrawing torsions while the stiff stage carries the rest along.

With w = p(θ, y) / q(y | θ) and ε the stiff stage's noise, they sample N(ε) w^β. That is the target at β = 1.
A lower β flattens the torsions' free energy surface and leaves bonds and angles at the true temperature.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from openmmfalcon.inference.target import Points, Target, finite_or_zero_weight

_REFRESH = 0.3


def refreshed(noise: Tensor, angle: float, generator: torch.Generator) -> Tensor:
    """Normal noise turned by `angle` towards fresh noise: a reversible move that keeps its law."""
    return torch.empty_like(noise).normal_(0, math.sin(angle), generator=generator).add_(noise, alpha=math.cos(angle))


class Visits(NamedTuple):
    """Points with ln w (B,), the stiff stage's weight, and ln q(θ) (B,), the warp's density."""

    points: Points
    log_w: Tensor
    log_q: Tensor


class Walkers:
    """A population of independent chains."""

    @torch.no_grad()
    def __init__(self, target: Target, start: Tensor, size: int, generator: torch.Generator) -> None:
        """`size` walkers at random columns of the torsions `start` (d, ·)."""
        self.target = target
        self.generator = generator
        self.points, _ = self._completed(start[:, torch.randint(start.shape[1], (size,), generator=generator)])

    @torch.no_grad()
    def wander(self, moves: int, beta: float) -> Tensor:
        """Make local moves, which use neither the flow map nor the warp. Returns ln w."""
        stiff = self.target.proposal.stiff
        torsions, whitened, log_p, _ = self.points
        noise, log_q = stiff.inverse(whitened, stiff.condition(torsions))
        log_w = finite_or_zero_weight(log_p - log_q)
        moved = torch.zeros_like(log_w, dtype=torch.bool)
        for _ in range(moves if len(torsions) else 0):
            new_torsions = self._turned(torsions)
            new_noise = refreshed(noise, _REFRESH, self.generator)
            new_whitened, new_log_w = self.target.complete(new_torsions, new_noise)
            accepted = self._accepts(beta * (new_log_w - log_w))
            torsions, whitened = new_torsions.where(accepted, torsions), new_whitened.where(accepted, whitened)
            noise, log_w = new_noise.where(accepted, noise), new_log_w.where(accepted, log_w)
            moved |= accepted
        if moved.any():
            rows = moved.nonzero()[:, 0]
            scored = self.target.score(torsions[:, rows], whitened[:, rows])
            self.points = Points._make(
                old.index_copy(-1, rows, new) for old, new in zip(self.points, scored, strict=True)
            )
        return log_w

    @torch.no_grad()
    def advance(self, moves: int, beta: float) -> tuple[Visits, Visits]:
        """Local moves, then one jump to a fresh draw of the warp. Returns the walkers, and the draws."""
        proposal = self.target.proposal
        log_w = self.wander(moves, beta)
        walkers = Visits(self.points, log_w, proposal.warp.log_density(self.points.torsions))
        torsions, log_q = proposal.warp(self._uniform(*self.points.torsions.shape))
        draws = Visits(*self._completed(torsions), log_q)
        accepted = self._accepts(beta * (draws.log_w - walkers.log_w) - (draws.log_q - walkers.log_q))
        self.points = draws.points.where(accepted, self.points)
        return walkers, draws

    def _completed(self, torsions: Tensor) -> tuple[Points, Tensor]:
        """Points with fresh stiff coordinates at these torsions, and their ln w."""
        stiff = self.target.proposal.stiff
        whitened, log_q = stiff(self.target.stiff_noise(torsions.shape[1], self.generator), stiff.condition(torsions))
        points = self.target.score(torsions, whitened)
        return points, finite_or_zero_weight(points.log_p - log_q)

    def _turned(self, torsions: Tensor) -> Tensor:
        """A symmetric proposal: one to three neighbouring torsions are redrawn, nudged or mirrored."""
        dimension, count = torsions.shape
        first, span, kind, size = self._uniform(4, count)
        index = torch.arange(dimension)[:, None]
        chosen = (index - (first * dimension).floor()) % dimension <= (3 * span.square()).floor()
        # Half of the steps span the circle. Mirroring flips rings and inverts amines.
        reach = torch.where(kind < 0.5, math.pi, 0.2 + size)
        turned = torch.where(kind > 0.85, -torsions, torsions + reach * (2 * self._uniform(dimension, count) - 1))
        return ((turned + math.pi) % math.tau - math.pi).where(chosen, torsions)

    def _accepts(self, log_ratio: Tensor) -> Tensor:
        return self._uniform(len(log_ratio)).log() < log_ratio

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)
