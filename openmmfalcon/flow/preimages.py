"""Undoing a flow map by Newton's method, to find its density at points that it did not draw."""

import torch
from torch import Tensor

from openmmfalcon.flow.jumps import FlowMap

_JACOBIANS = 8
_TRIALS_PER_JACOBIAN = 4
_TOLERANCE = 2e-5


@torch.no_grad()
def preimage(flow_map: FlowMap, x: Tensor, times: Tensor) -> Tensor:
    """Points z (B, d) that the jumps along `times` send to `x`. The search can fail, so check where they land."""
    for i in reversed(range(len(times) - 1)):
        x = _undo_jump(flow_map, x, times[i : i + 2])
    return x


def _undo_jump(flow_map: FlowMap, goal: Tensor, times: Tensor) -> Tensor:
    """Starts from the reversed jump. Each Jacobian costs as much as d jumps, and so serves for several steps."""
    s, t = times
    identity = torch.eye(goal.shape[1], dtype=goal.dtype, device=goal.device)

    def miss_of(x: Tensor, rows: Tensor) -> Tensor:
        return flow_map.space.displacement(goal[rows], flow_map.push(x, times))

    found, rows = flow_map.push(goal, times.flip(0)), torch.arange(len(goal), device=goal.device)
    miss, reach = miss_of(found, rows), goal.new_ones(len(goal), 1)
    for _ in range(_JACOBIANS):
        (unsolved,) = torch.where(miss.square().mean(1) > _TOLERANCE**2)
        if not len(unsolved):
            break
        rows, miss, reach = rows[unsolved], miss[unsolved], reach[unsolved]
        x = found[rows]
        inverse = torch.linalg.inv_ex(identity + (t - s) * flow_map.network.with_jacobian(x, s, t)[1]).inverse
        for _ in range(_TRIALS_PER_JACOBIAN):
            trial = x - reach * (inverse @ miss[:, :, None])[:, :, 0]
            trial_miss = miss_of(trial, rows)
            nearer = trial_miss.square().sum(1, keepdim=True) < miss.square().sum(1, keepdim=True)
            x, miss = trial.where(nearer, x), trial_miss.where(nearer, miss)
            reach = (2 * reach).clamp_max(1).where(nearer, reach / 2)
        found[rows] = x
    return found
