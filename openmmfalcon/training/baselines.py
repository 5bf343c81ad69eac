"""What the FALCON paper trains only to compare with. Each function trains as its result is iterated; see `descend`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from openmmfalcon.flow.continuous import path_matching_loss
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.training.cartesian_fit import Recipe, descend, rotated_batch


def fit_continuous(
    flow_map: FlowMap,
    data: Tensor,
    recipe: Recipe,
    generator: torch.Generator,
    seconds: float | None = None,
    path: str = "straight",
) -> Iterator[float]:
    """As `fit_cartesian`, but only the velocity u(x, s, s) is trained, for a `ContinuousFlow`."""

    def loss(live: FlowMap) -> Tensor:
        return path_matching_loss(live, rotated_batch(data, recipe.batch_size, generator), generator, path)

    return descend(flow_map, loss, recipe, seconds)


def fit_inverse(
    inverse: FlowMap,
    flow_map: FlowMap,
    times: Tensor,
    recipe: Recipe,
    generator: torch.Generator,
    seconds: float | None = None,
) -> Iterator[float]:
    """Train a second map, run along `times` backwards, to return the frozen `flow_map`'s samples to their noise.

    It can succeed only if `flow_map` is one to one. A copy of `flow_map` is a good start. Every batch is fresh.
    """

    def loss(live: FlowMap) -> Tensor:
        return _misses(live, flow_map, times, recipe.batch_size, generator).square().mean()

    return descend(inverse, loss, recipe, seconds)


@torch.no_grad()
def inverse_error(inverse: FlowMap, flow_map: FlowMap, times: Tensor, n: int, generator: torch.Generator) -> float:
    """The root mean square distance by which `inverse` misses the noise. For `flow_map` itself, its round trip's."""
    return float(_misses(inverse, flow_map, times, n, generator).square().sum(1).mean().sqrt())


def _misses(inverse: FlowMap, flow_map: FlowMap, times: Tensor, n: int, generator: torch.Generator) -> Tensor:
    z = flow_map.space.sample(n, generator)
    with torch.no_grad():
        x = flow_map.push(z, times)
    return flow_map.space.displacement(z, inverse.push(x, times.flip(0)))
