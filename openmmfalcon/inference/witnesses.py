"""Checks that a Cartesian model proposes every state that matters, with draws of the target that it has never seen.

They come from the internal model, which has passed its own check and shares neither coordinates nor weights with it.
"""

import math
from typing import NamedTuple

from torch import Tensor

from openmmfalcon.inference.diagnostics import HEAVY_WEIGHTS, MAX_UNCOVERED
from openmmfalcon.model.cartesian import CartesianProposal

_FIRST_BATCH = 8
# A processor gets as many witnesses as this many multiply-adds of one Jacobian each pay for, and at least the fewest.
_WORK_ON_CPU, _FEWEST_ON_CPU = 1e12, 300


class Witnesses(NamedTuple):
    """Equally weighted points (M, d) of the target in random order, and their log density −u − ln Z (M,)."""

    points: Tensor
    log_p: Tensor


def weigh_witnesses(proposal: CartesianProposal, witnesses: Witnesses, times: Tensor) -> list[float]:
    """The shares of the witnesses whose weights, had the model drawn them, would exceed each of `HEAVY_WEIGHTS`."""
    points, log_p = (part.to(times.device) for part in witnesses)
    if times.is_cpu:
        work = proposal.cost * proposal.n_noise * (len(times) - 1)
        points = points[: max(_FEWEST_ON_CPU, int(_WORK_ON_CPU / work))]
    limits = log_p.new_tensor(HEAVY_WEIGHTS).log()[:, None]
    counts, done = limits.new_zeros(len(limits)), 0
    # A model that fails plainly is not worth the time of the rest.
    while done < len(points) and counts[-1] < 5 + 3 * MAX_UNCOVERED * done:
        rows = slice(done, min(max(_FIRST_BATCH, 4 * done), len(points)))
        log_w = (log_p[rows] - proposal.log_q_at(points[rows], times)).nan_to_num(math.inf)
        counts, done = counts + (log_w > limits).sum(1), rows.stop
    return [count / done for count in counts.tolist()]
