"""Monte Carlo walkers that cross barriers by redrawing torsions while the stiff stage carries the rest along.

With w = p(θ, y) / q(y | θ) and ε the stiff stage's noise, they sample N(ε) w^β. That is the target at β = 1.
A lower β flattens the torsions' free energy surface and leaves bonds and angles at the true temperature.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from openmmfalcon.inference.moves import accepts, glide, refreshed
from openmmfalcon.inference.target import Points, Target, finite_or_zero_weight
from openmmfalcon.molecule.automorphisms import Symmetries

# The angle by which a move renews the stiff noise.
_REFRESH = 0.3
_LARGEST_LEAP = 1.0
_BROKEN_SYMMETRY = 3.0
# Each draw is offered to this many walkers, so that one from a neglected basin gets noticed within a few rounds.
_OFFERS = 8


class Visits(NamedTuple):
    """Points with ln w (B,), the stiff stage's weight, and ln q(θ) (B,), the warp's density."""

    points: Points
    log_w: Tensor
    log_q: Tensor


class Walkers:
    """A population of chains. They are independent except in `advance`, where they share draws."""

    @torch.no_grad()
    def __init__(self, target: Target, start: Tensor, size: int, generator: torch.Generator) -> None:
        """`size` walkers at random columns of the torsions `start` (d, ·)."""
        self.target = target
        self.generator = generator
        self.points, _ = self._completed(start[:, torch.randint(start.shape[1], (size,), generator=generator)])

    def wander(self, moves: int, beta: float) -> Tensor:
        """Make local moves, which use neither the flow map nor the warp. Returns ln w."""
        return self._move(moves, beta, 0.0).log_w

    @torch.no_grad()
    def relax(self, beta: float) -> None:
        """Move the stiff coordinates along the forces. Without this, a basin that the stiff stage fits badly would
        look far less populated than it is."""
        end = glide(self.target, self.points, beta, _LARGEST_LEAP, self.generator)
        self.points = end.points.where(accepts(end.log_ratio, self.generator), self.points)

    def swap(self, symmetries: Symmetries) -> None:
        """Move each walker to a random symmetric copy of itself, which no local move may be able to reach."""
        points, copies = self.points, self.target.copies(self.points, symmetries, self.generator)
        # The measure differs between copies by far less than this. A larger drop means that the symmetry is broken.
        self.points = copies.where(copies.log_p > points.log_p - _BROKEN_SYMMETRY, points)

    @torch.no_grad()
    def advance(self, beta: float, tilt: float, relax: bool) -> tuple[Visits, Visits]:
        """A local move, then a jump to a fresh draw of the warp. Returns the walkers before the jump, and the draws.

        The moves favour points by a further factor (w^β / q)^tilt, which draws them to where the model falls short.
        That makes them fit for training only.
        """
        if relax:
            self.relax(beta)
        walkers = self._move(0 if relax else 1, beta, tilt)
        torsions, log_q = self.target.proposal.warp(self._uniform(*self.points.torsions.shape))
        draws = Visits(*self._completed(torsions), log_q)
        size = len(log_q)
        own = torch.arange(size)
        candidates = torch.cat([own[None], size + (own + torch.arange(_OFFERS)[:, None]) % size])
        log_weights = (1 + tilt) * torch.cat([beta * each.log_w - each.log_q for each in (walkers, draws)])
        # With Gumbel noise, the largest is a choice in proportion to the weights.
        best = (log_weights[candidates] - self._uniform(*candidates.shape).log().neg().log()).argmax(0)
        self.points = Points.join([self.points, draws.points]).take(candidates[best, own])
        return walkers, draws

    @torch.no_grad()
    def _move(self, moves: int, beta: float, tilt: float) -> Visits:
        stiff, warp = self.target.proposal.stiff, self.target.proposal.warp

        def density(torsions: Tensor) -> Tensor:
            return warp.log_density(torsions) if tilt else torsions.new_zeros(torsions.shape[1])

        torsions, whitened, log_p, _ = self.points
        noise, log_q_stiff = stiff.inverse(whitened, stiff.condition(torsions))
        log_w, log_q = finite_or_zero_weight(log_p - log_q_stiff), density(torsions)
        moved = torch.zeros_like(log_w, dtype=torch.bool)
        for _ in range(moves):
            new_torsions, new_noise = self._turned(torsions), refreshed(noise, _REFRESH, self.generator)
            new_whitened, new_log_w = self.target.complete(new_torsions, new_noise)
            new_log_q = density(new_torsions)
            accepted = accepts((1 + tilt) * beta * (new_log_w - log_w) - tilt * (new_log_q - log_q), self.generator)
            torsions, whitened = new_torsions.where(accepted, torsions), new_whitened.where(accepted, whitened)
            noise = new_noise.where(accepted, noise)
            log_w, log_q = new_log_w.where(accepted, log_w), new_log_q.where(accepted, log_q)
            moved |= accepted
        if moved.any():
            rows = moved.nonzero()[:, 0]
            scored = self.target.score(torsions[:, rows], whitened[:, rows])
            self.points = Points._make(
                old.index_copy(-1, rows, new) for old, new in zip(self.points, scored, strict=True)
            )
        return Visits(self.points, log_w, log_q)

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

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)
