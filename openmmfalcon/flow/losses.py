"""The FALCON losses. Each gives one term per sample, of shape (B,), summed over the coordinates.

A point x = x₀ + s v lies on the straight path from a base draw x₀ to a data point x₁ = x₀ + v, which has the weight w.

**The control weight c.** Where the unweighted data are uniform on a torus, v is independent of x and has mean zero.
Then w v can be replaced by (w − c) v without changing the expected gradient, and c = 1 removes all of its noise where
w = 1. If the points were picked from uniform ones with probabilities ∝ g, divide both w and c by g. For any other
data c must be 0.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from openmmfalcon.errors import FalconError
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.networks import Network
from openmmfalcon.flow.spaces import Space

OBJECTIVES = ("additive", "meanflow")


def sample_time_pairs(n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """`n` pairs s ≤ t. The length t − s is uniform, so that long jumps are trained as often as short ones."""
    length, place = torch.rand(2, n, generator=generator, dtype=torch.float32, device=generator.device)
    s = place * (1 - length)
    return s, s + length


def _regression(u: Tensor, weighted_target: Tensor, weights: Tensor) -> Tensor:
    """w |u − target|², less the term without u. Taking w · target as one vector allows w = 0."""
    return (u * (weights[:, None] * u - 2 * weighted_target.detach())).sum(1)


def flow_matching_loss(network: Network, x: Tensor, v: Tensor, s: Tensor, weights: Tensor, control: Tensor) -> Tensor:
    """w |u|² − 2 (w − c) u · v with u = u(x, s, s), which the marginal velocity minimises."""
    return _regression(network(x, s, s), (weights - control)[:, None] * v, weights)


def meanflow_loss(
    network: Network, x: Tensor, v: Tensor, s: Tensor, t: Tensor, weights: Tensor, control: Tensor
) -> Tensor:
    """Regress u(x, s, t) on v + (t − s) du/ds, with du/ds taken along the path (Geng et al. 2025).

    The sign is plus because x belongs to the lower limit s; the FALCON paper prints a minus.
    """
    weighted_v = (weights - control)[:, None] * v
    u, weighted_rate, *_ = torch.func.jvp(lambda x, s: network(x, s, t), (x, s), (weighted_v, weights))
    return _regression(u, weighted_v + (t - s)[:, None] * weighted_rate, weights)


def additive_loss(network: Network, x: Tensor, s: Tensor, t: Tensor, u: Tensor, weights: Tensor) -> Tensor:
    """w |u − ū|², where u = u(x, s, t) and ū is the mean velocity of two jumps by way of the middle time."""
    with torch.no_grad():
        middle = (s + t) / 2
        first = network(x, s, middle)
        second = network(x + (middle - s)[:, None] * first, middle, t)
    return weights * (u - (first + second) / 2).square().sum(1)


def cycle_loss(network: Network, x: Tensor, s: Tensor, t: Tensor, u: Tensor, weights: Tensor) -> Tensor:
    """w |X(X(x, s, t), t, s) − x|², where u = u(x, s, t). It is zero only if the jump does not fold."""
    length = (t - s)[:, None]
    return weights * (length * (u - network(x + length * u, t, s))).square().sum(1)


def sample_paths(space: Space, data: Tensor, s: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """x and v at the times `s` (B,) on two antithetic paths to each point of `data`, as (2, B, d)."""
    z = space.sample(len(data), generator)
    v = torch.stack([space.displacement(start, data) for start in (z, space.mirror(z, data))])
    return data - (1 - s)[:, None] * v, v


def _both_paths(x: Tensor, v: Tensor, *per_point: Tensor) -> list[Tensor]:
    return [x.flatten(0, 1), v.flatten(0, 1), *(values.repeat(2) for values in per_point)]


def falcon_loss(
    flow_map: FlowMap,
    data: Tensor,
    generator: torch.Generator,
    *,
    weights: Tensor | None = None,
    control: Tensor | None = None,
    objective: str = "additive",
    cycle_weight: float = 10.0,
    jump_weight: float = 1.0,
    retime: Callable[[Tensor], Tensor] = lambda times: times,
) -> Tensor:
    """flow matching + `jump_weight` · `objective` + `cycle_weight` · cycle, per coordinate and up to a constant.

    Each term is a mean over the batch `data` (B, d), but the two costly ones use only its first half.
    `weights` and `control` have shape (B,), and default to 1 and 0. `retime` is a rising map of [0, 1] onto itself,
    which moves the training times to where they are needed.
    """
    if objective not in OBJECTIVES:
        raise FalconError(f"There is no objective {objective!r}. Choose one of: {', '.join(OBJECTIVES)}.")
    network, space, n = flow_map.network, flow_map.space, len(data)
    weights = data.new_ones(n) if weights is None else weights
    control = data.new_zeros(n) if control is None else control

    s = retime(torch.rand(n, generator=generator, dtype=data.dtype, device=data.device))
    x, v = sample_paths(space, data, s, generator)
    matching = flow_matching_loss(network, *_both_paths(x, v, s, weights, control))

    jumps = math.ceil(n / 2)
    weights, control = weights[:jumps], control[:jumps]
    s, t = map(retime, sample_time_pairs(jumps, generator))
    x, v = sample_paths(space, data[:jumps], s, generator)
    u = network(x[0], s, t)
    if objective == "additive":
        jumping = additive_loss(network, x[0], s, t, u, weights)
    else:
        jumping = meanflow_loss(network, *_both_paths(x, v, s, t, weights, control))
    cycle = cycle_loss(network, x[0], s, t, u, weights)
    return (matching.mean() + jump_weight * jumping.mean() + cycle_weight * cycle.mean()) / data.shape[1]
