"""The FALCON paper's training recipe: AdamW on a cosine schedule with a warm-up, and a moving average of weights."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic

import torch
from torch import Tensor

from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.losses import falcon_loss
from openmmfalcon.flow.spaces import randomly_rotated

_WEIGHT_DECAY = 1e-4
_WARM_UP = 0.05
_AVERAGE_DECAY = 0.999
_LARGEST_GRADIENT = 1.0


@dataclass(frozen=True)
class Recipe:
    """How a Cartesian model is trained. The first three defaults are the paper's."""

    objective: str = "meanflow"
    cycle_weight: float = 10.0
    learning_rate: float = 5e-4
    batch_size: int = 256
    iterations: int = 100_000


def descend(
    flow_map: FlowMap, loss: Callable[[FlowMap], Tensor], recipe: Recipe, seconds: float | None = None
) -> Iterator[float]:
    """Minimise `loss`, and yield the finished share after each iteration.

    The schedule ends with `recipe.iterations` or with `seconds`, whichever comes first. A copy is trained, and
    `flow_map` follows as its moving average. Nothing in the loop waits for a GPU.
    """
    started = monotonic()
    live = copy.deepcopy(flow_map).requires_grad_()
    parameters: list[Tensor] = list(live.parameters())
    averages = [each.detach() for each in flow_map.parameters()]
    optimiser = torch.optim.AdamW(parameters, weight_decay=_WEIGHT_DECAY, fused=True)
    iteration, done = 0, 0.0
    while done < 1:
        with torch.enable_grad():
            loss(live).backward()
        iteration += 1
        by_clock = (monotonic() - started) / seconds if seconds else 0.0
        before, done = done, min(1.0, max(iteration / recipe.iterations, by_clock))
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * learning_rate_share((before + done) / 2)
        torch.nn.utils.clip_grad_norm_(parameters, _LARGEST_GRADIENT, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        # Early on the average is shorter, or a brief training would end near its start.
        with torch.no_grad():
            torch._foreach_lerp_(averages, parameters, max(1 - _AVERAGE_DECAY, 10 / (iteration + 9)))
        yield done


def learning_rate_share(done: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    if done < _WARM_UP:
        return done / _WARM_UP
    return (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2


def rotated_batch(data: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Random rows of `data` (F, 3N − 3), each in a random orientation."""
    rows = torch.randint(len(data), (size,), generator=generator, device=data.device)
    return randomly_rotated(data[rows], generator)


def fit_cartesian(
    flow_map: FlowMap, data: Tensor, recipe: Recipe, generator: torch.Generator, seconds: float | None = None
) -> Iterator[float]:
    """Train `flow_map` on `data` from `CartesianProposal.measure`, as the result is iterated. See `descend`."""

    def loss(live: FlowMap) -> Tensor:
        return falcon_loss(
            live,
            rotated_batch(data, recipe.batch_size, generator),
            generator,
            objective=recipe.objective,
            cycle_weight=recipe.cycle_weight,
            retime=_towards_the_data,
        )

    return descend(flow_map, loss, recipe, seconds)


def _towards_the_data(times: Tensor) -> Tensor:
    """Bond lengths are decided in the last few percent of the time, where the EDM grid takes its short jumps."""
    return 1 - (1 - times).square()
