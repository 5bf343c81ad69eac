"""Monte Carlo walkers that cross barriers by redrawing torsions while the stiff stage carries the rest along.

With w = p(θ, y) / q(y | θ) and ε the stiff stage's noise, they sample N(ε) w^β. That is the target at β = 1.
A lower β flattens the torsions' free energy surface and leaves bonds and angles at the true temperature.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from openmmfalcon.inference import columns
from openmmfalcon.inference.dynamics import Constraints, langevin
from openmmfalcon.inference.moves import accepts, crossed, glide, refreshed, turned
from openmmfalcon.inference.target import Points, Target, finite_or_zero_weight, random_rows
from openmmfalcon.molecule.automorphisms import Symmetries

# The angle by which a move renews the stiff noise.
_REFRESH = 0.3
_LARGEST_LEAP = 1.0
_BROKEN_SYMMETRY = 3.0
# Each draw is offered to this many walkers, so that one from a neglected basin gets noticed within a few rounds.
_OFFERS = 8
# The range of ln(w^β / q), about the walkers' median, that the tilt answers to. With no bounds it would drive walkers
# out of a basin as soon as the model overshoots there, and the basin would be forgotten.
_TILTED = (-2.0, 6.0)
_STIRRING_STEPS = 30
_SOFT_FOR_A_CROSSING, _MOST_CROSSINGS = 6, 2


class Visits(NamedTuple):
    """Points with ln w (B,), the stiff stage's weight, and ln q(θ) (B,), the warp's density."""

    points: Points
    log_w: Tensor
    log_q: Tensor


class Walkers:
    """A population of chains. They are independent except in `advance`, where they share draws and torsions."""

    @torch.no_grad()
    def __init__(self, target: Target, start: Tensor, size: int, generator: torch.Generator) -> None:
        """`size` walkers at random columns of the torsions `start` (d, ·)."""
        self.target = target
        self.generator = generator
        self._centre: Tensor | float = 0.0
        self.points, _ = self._completed(start[:, random_rows(start.shape[1], size, generator)])

    @torch.no_grad()
    def positions(self) -> Tensor:
        """(B, N, 3)."""
        return self.target.proposal.conformations(self.points.torsions, self.points.whitened)[0]

    def wander(self, moves: int, beta: float) -> Tensor:
        """Make local moves, which use neither the flow map nor the warp. Returns ln w."""
        return self._move(moves, 0, beta, 0.0).log_w

    @torch.no_grad()
    def relax(self, beta: float) -> None:
        """Move the stiff coordinates along the forces. Without this, a basin that the stiff stage fits badly would
        look far less populated than it is."""
        end = glide(self.target, self.points, beta, _LARGEST_LEAP, self.generator)
        self.points = columns.where(accepts(end.log_ratio, self.generator), end.points, self.points)

    def swap(self, symmetries: Symmetries) -> None:
        """Move each walker to a random symmetric copy of itself, which no local move may be able to reach."""
        points, copies = self.points, self.target.copies(self.points, symmetries, self.generator)
        # The measure differs between copies by far less than this. A larger drop means that the symmetry is broken.
        self.points = columns.where(copies.log_p > points.log_p - _BROKEN_SYMMETRY, copies, points)

    @torch.no_grad()
    def stir(self, rows: Tensor, constraints: Constraints) -> None:
        """Run dynamics on these walkers. In a tight fold that the model fits badly, all other moves are refused."""
        old = self.points.take(rows)
        start, _ = self.target.proposal.conformations(old.torsions, old.whitened)
        end = langevin(self.target, start, constraints, [self.target.kt] * _STIRRING_STEPS, self.generator)
        new = self.target.score_positions(end.positions)
        self.points = self.points.put(rows, columns.where(new.log_p.isfinite(), new, old))

    def log_ratios(self, points: Points, beta: float) -> Tensor:
        """ln(w^β / q) of any points, under the model as it is now."""
        return beta * self._weighed(points)[1] - self.target.proposal.warp.log_density(points.torsions)

    @torch.no_grad()
    def advance(self, beta: float, tilt: float, relax: bool) -> tuple[Visits, Visits]:
        """Local moves, then a jump to a fresh draw of the warp. Returns the walkers before the jump, and the draws.

        The moves favour points by a further, bounded factor (w^β / q)^tilt, which draws them to where the model falls
        short. That makes them fit for training only.
        """
        if relax:
            self.relax(beta)
        crossings = min(self.target.proposal.n_soft // _SOFT_FOR_A_CROSSING, _MOST_CROSSINGS)
        walkers = self._move(0 if relax else 1, crossings, beta, tilt)
        torsions, log_q = self.target.proposal.warp(self._uniform(*self.points.torsions.shape))
        draws = Visits(*self._completed(torsions), log_q)
        size = len(log_q)
        own = torch.arange(size, device=log_q.device)
        candidates = torch.cat([own[None], size + (own + torch.arange(_OFFERS, device=own.device)[:, None]) % size])
        log_weights = torch.cat([beta * each.log_w - each.log_q for each in (walkers, draws)])
        log_weights += tilt * self._bounded(log_weights)
        # With Gumbel noise, the largest is a choice in proportion to the weights.
        best = (log_weights[candidates] - self._uniform(*candidates.shape).log().neg().log()).argmax(0)
        self.points = columns.join([self.points, draws.points]).take(candidates[best, own])
        return walkers, draws

    @torch.no_grad()
    def _move(self, turns: int, crossings: int, beta: float, tilt: float) -> Visits:
        warp = self.target.proposal.warp

        def density(torsions: Tensor) -> Tensor:
            return warp.log_density(torsions) if tilt else torsions.new_zeros(torsions.shape[1])

        torsions, whitened = self.points[:2]
        (noise, log_w), log_q = self._weighed(self.points), density(torsions)
        self._centre = (beta * log_w - log_q).median().nan_to_num(0, 0, 0)
        moved = torch.zeros_like(log_w, dtype=torch.bool)
        for move in range(turns + crossings):
            if move < turns:
                new_torsions, teams = turned(torsions, self.generator), torch.arange(len(moved), device=moved.device)
            else:
                new_torsions, teams = crossed(torsions, self.target.proposal.soft_neighbours, self.generator)
            new_noise = refreshed(noise, _REFRESH, self.generator)
            new_whitened, new_log_w = self.target.complete(new_torsions, new_noise)
            new_log_q = density(new_torsions)
            favour = self._bounded(beta * new_log_w - new_log_q) - self._bounded(beta * log_w - log_q)
            log_ratios = torch.zeros_like(log_w).index_add_(0, teams, beta * (new_log_w - log_w) + tilt * favour)
            accepted = accepts(log_ratios, self.generator)[teams]
            torsions, whitened = new_torsions.where(accepted, torsions), new_whitened.where(accepted, whitened)
            noise = new_noise.where(accepted, noise)
            log_w, log_q = new_log_w.where(accepted, log_w), new_log_q.where(accepted, log_q)
            moved |= accepted
        if moved.any():
            rows = moved.nonzero()[:, 0]
            self.points = self.points.put(rows, self.target.score(torsions[:, rows], whitened[:, rows]))
        return Visits(self.points, log_w, log_q)

    def _weighed(self, points: Points) -> tuple[Tensor, Tensor]:
        """ε and ln w."""
        stiff = self.target.proposal.stiff
        noise, log_q = stiff.inverse(points.whitened, stiff.condition(points.torsions))
        return noise, finite_or_zero_weight(points.log_p - log_q)

    def _bounded(self, log_ratios: Tensor) -> Tensor:
        return (log_ratios - self._centre).clamp(*_TILTED)

    def _completed(self, torsions: Tensor) -> tuple[Points, Tensor]:
        """Points with fresh stiff coordinates at these torsions, and their ln w."""
        stiff = self.target.proposal.stiff
        whitened, log_q = stiff(self.target.stiff_noise(torsions.shape[1], self.generator), stiff.condition(torsions))
        points = self.target.score(torsions, whitened)
        return points, finite_or_zero_weight(points.log_p - log_q)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device=self.generator.device)
