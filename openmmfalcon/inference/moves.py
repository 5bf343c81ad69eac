"""Moves of the model's normal noise, shared by the walkers and by SMC."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from openmmfalcon.inference.target import Points, Target, finite_or_zero_weight
from openmmfalcon.model.conditioner import Conditioning

_LEAPS = 2


def refreshed(noise: Tensor, angle: float, generator: torch.Generator) -> Tensor:
    """Normal noise turned by `angle` towards fresh noise: a reversible move that keeps its law."""
    return torch.empty_like(noise).normal_(0, math.sin(angle), generator=generator).add_(noise, alpha=math.cos(angle))


def wrapped(angles: Tensor) -> Tensor:
    """In [−π, π)."""
    return (angles + math.pi) % math.tau - math.pi


def turned(torsions: Tensor, generator: torch.Generator) -> Tensor:
    """A symmetric proposal for torsions (d, B): one to three neighbouring ones are redrawn, nudged or mirrored."""
    dimension, count = torsions.shape
    first, span, kind, size = torsions.new_empty(4, count).uniform_(generator=generator)
    index = torch.arange(dimension, device=torsions.device)[:, None]
    chosen = (index - (first * dimension).floor()) % dimension <= (3 * span.square()).floor()
    # Half of the steps span the circle. Mirroring flips rings and inverts amines.
    reach = (0.2 + size).masked_fill(kind < 0.5, math.pi)
    steps = reach * torch.empty_like(torsions).uniform_(-1, 1, generator=generator)
    moved = torch.where(kind > 0.85, -torsions, torsions + steps)
    return wrapped(moved).where(chosen, torsions)


def crossed(torsions: Tensor, neighbours: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A symmetric proposal: random pairs of columns of torsions (d, B) trade the first few of a row of `neighbours`.

    That joins the rare states of different parts far sooner than blind steps do. Also returns each column's pair (B,),
    which must be accepted or refused as one.
    """
    count, device = torsions.shape[1], torsions.device
    order = torch.randperm(count, generator=generator, device=device)
    partners = torch.empty_like(order).scatter_(0, order, order.flip(0))
    pairs = partners.minimum(torch.arange(count, device=device))
    centre, span = torsions.new_empty(2, count).uniform_(generator=generator)[:, pairs]
    rows = neighbours[(centre * len(neighbours)).long()].T
    traded = torch.arange(len(rows), device=device)[:, None] <= 1 + span * (len(rows) - 1)
    chosen = torch.zeros_like(torsions, dtype=torch.bool).scatter_(0, rows, traded)
    return torsions[:, partners].where(chosen, torsions), pairs


def accepts(log_ratio: Tensor, generator: torch.Generator) -> Tensor:
    """Metropolis's verdict on each of a batch of moves. NaN is a refusal."""
    return torch.empty_like(log_ratio).uniform_(generator=generator).log() < log_ratio


class Glide(NamedTuple):
    """Where a move ends: ε (n, B), the points, their ln w (B,), and the log of the move's Metropolis ratio (B,)."""

    noise: Tensor
    points: Points
    log_w: Tensor
    log_ratio: Tensor


def glide(target: Target, points: Points, beta: float, largest_angle: float, generator: torch.Generator) -> Glide:
    """`glide_noise`, from points that are scored already."""
    given = target.proposal.stiff.condition(points.torsions)
    noise, _ = target.proposal.stiff.inverse(points.whitened, given)
    return glide_noise(target, points.torsions, given, noise, points, beta, largest_angle, generator)


def glide_noise(
    target: Target,
    torsions: Tensor,
    given: Conditioning,
    noise: Tensor,
    start: Points | None,
    beta: float,
    largest_angle: float,
    generator: torch.Generator,
) -> Glide:
    """Hamiltonian dynamics of the stiff noise at fixed torsions, for the density N(ε) w^β, w = p(θ, y) / q(y | θ).

    A leap rotates ε and its momentum, which is exact for N(ε), between two kicks by β ∇ ln w. Each point takes a
    random angle, down to a tenth of the largest, since a folded chain needs far shorter leaps than an open one.
    """
    angle = largest_angle * 0.1 ** torch.empty_like(noise[0]).uniform_(generator=generator).square()

    @torch.enable_grad()
    def weigh(noise: Tensor, known: Points | None) -> tuple[Points, Tensor, Tensor]:
        variable = noise.detach().requires_grad_()
        whitened, log_q = target.proposal.stiff(variable, given)
        scored = known or target.score(torsions, whitened.detach())
        (pull,) = torch.autograd.grad((whitened * scored.gradient).sum() - log_q.sum(), variable)
        kick = pull.mul_(beta * angle / 2)
        # Any kick that depends on position alone leaves the move exact. A capped one gets out of clashes.
        kick *= (2 * kick.square().sum(0).rsqrt()).clamp_max(1)
        return scored, finite_or_zero_weight(scored.log_p - log_q.detach()), kick.nan_to_num_(0, 0, 0)

    def log_density(noise: Tensor, momentum: Tensor, log_w: Tensor) -> Tensor:
        return beta * log_w - (noise.square() + momentum.square()).sum(0) / 2

    momentum = target.stiff_noise(len(angle), generator)
    moved, log_w, kick = weigh(noise, start)
    before = log_density(noise, momentum, log_w)
    cos, sin = angle.cos(), angle.sin()
    for _ in range(_LEAPS):
        momentum = momentum + kick
        noise, momentum = cos * noise + sin * momentum, cos * momentum - sin * noise
        moved, log_w, kick = weigh(noise, None)
        momentum = momentum + kick
    return Glide(noise, moved, log_w, log_density(noise, momentum, log_w) - before)
