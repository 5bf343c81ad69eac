"""Fit a flow map on the torus to weighted uniform points."""

from collections.abc import Callable

import torch
from torch import Tensor

from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.losses import falcon_loss
from openmmfalcon.training.adam import Adam


def fit_flow_map(
    flow_map: FlowMap,
    points: Tensor,
    weights: Tensor,
    *,
    iterations: int,
    generator: torch.Generator,
    objective: str = "additive",
    on_progress: Callable[[float], None] | None = None,
) -> None:
    """Train `flow_map` in place towards the density ∝ `weights` (n,; mean 1) at the uniform `points` (n, d)."""
    optimizer = Adam(flow_map.parameters())
    points, weights = points.float(), weights.float()
    for iteration in range(iterations):
        rows = torch.randint(len(points), (512,), generator=generator)
        loss = falcon_loss(
            flow_map, points[rows], generator, weights=weights[rows], control=torch.ones(512), objective=objective
        )
        optimizer.step(loss, 5e-3 * (1 - iteration / iterations))
        if on_progress is not None:
            on_progress((iteration + 1) / iterations)
