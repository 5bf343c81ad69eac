"""Fit a flow map on the torus to weighted uniform points."""

from collections.abc import Callable

import torch
from torch import Tensor

from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.losses import falcon_loss, sample_paths
from openmmfalcon.training.adam import Adam

_BATCH = 512
_WARM_UP = 20
_HELD_OUT_SHARE = 0.1
_PATHS_PER_HELD_OUT_POINT = 8


def fit_flow_map(
    flow_map: FlowMap,
    points: Tensor,
    weights: Tensor,
    *,
    iterations: int,
    generator: torch.Generator,
    objective: str = "additive",
    cycle_weight: float | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> None:
    """Train `flow_map` in place towards the density ∝ `weights` at `points`.

    `points` (n, d) are independent uniform draws. `weights` (n,) are non-negative with mean 1, and may be noisy.
    A tenth are held out, to shrink the map towards the identity as far as it has fitted noise.
    By default the `cycle_weight` rises with the weights' spread, up to the paper's 10.
    `on_progress` is given the finished share after each iteration.
    """
    if points.shape[1] == 0:
        return
    points, weights = points.float(), weights.float()
    held = max(2, int(_HELD_OUT_SHARE * len(points)))
    held_points, held_weights, points, weights = points[:held], weights[:held], points[held:], weights[held:]

    ess = 1 / max(1.0, float(weights.square().mean()))
    # A sharp target needs large steps and a strong cycle loss against folds, and gains nothing from the control.
    # A flat one needs its weights' noise averaged out and decayed away.
    control, peak_rate, decay = min(1.0, 2 * ess), 0.003 + 0.025 * (1 - ess), ess
    # MeanFlow's target carries the noise of v, while the additive one has none.
    jump_weight = 0.3 if objective == "meanflow" else 1 + 2 * ess
    # Each point is picked about in proportion to the size of its gradient.
    chances = (weights - control).abs() + 0.25 * weights + 0.05 * control
    chances /= chances.mean()
    cumulative = chances.double().cumsum(0)
    parameters = list(flow_map.parameters())
    optimizer = Adam(parameters)
    for iteration in range(iterations):
        picks = torch.rand(_BATCH, generator=generator, dtype=torch.float64, device=points.device)
        rows = torch.searchsorted(cumulative, picks * cumulative[-1])
        loss = falcon_loss(
            flow_map,
            points[rows],
            generator,
            weights=weights[rows] / chances[rows],
            control=control / chances[rows],
            objective=objective,
            cycle_weight=min(10.0, 1 / ess) if cycle_weight is None else cycle_weight,
            jump_weight=jump_weight,
        )
        rate = peak_rate * min(1, (iteration + 1) / _WARM_UP) * (1 - iteration / iterations)
        optimizer.step(loss, rate)
        with torch.no_grad():
            for parameter in parameters:
                parameter.mul_(1 - rate * decay)
        if on_progress is not None:
            on_progress((iteration + 1) / iterations)
    flow_map.network.rescale(_supported_scale(flow_map, held_points, held_weights, control, generator))


@torch.no_grad()
def _supported_scale(
    flow_map: FlowMap, points: Tensor, weights: Tensor, control: float, generator: torch.Generator
) -> float:
    """The factor α ≤ 1 on u that unseen points support. It is near 0 for a network that has learned only noise.

    The flow-matching loss of αu is least at α = E[(w − c) u · v] / E[w |u|²]. One standard error is added, so that a
    well-fitted map is left as it is.
    """
    gain, cost = torch.zeros_like(weights), torch.zeros_like(weights)
    for _ in range(_PATHS_PER_HELD_OUT_POINT):
        s = torch.rand(len(points), generator=generator, dtype=points.dtype, device=points.device)
        for x, v in zip(*sample_paths(flow_map.space, points, s, generator), strict=True):
            u = flow_map.network(x, s, s)
            gain += (weights - control) * (u * v).sum(1)
            cost += weights * u.square().sum(1)
    error = (gain - cost).std() / len(points) ** 0.5
    return float(((gain.mean() + error) / cost.mean()).nan_to_num(0.0).clamp(0, 1))
