"""Points where the model has fallen short, kept so that it cannot forget them.

A state that holds 10⁻⁴ of the distribution gives next to no gradient once it is learned, so it fades, and draws find it
again only by luck. Until they do, it is a heavy tail.
"""

from collections import deque

import torch

from openmmfalcon.inference import columns
from openmmfalcon.inference.target import Points, random_rows
from openmmfalcon.inference.walkers import Walkers

_KEPT_BATCHES, _BATCHES_LOOKED_AT = 400, 8
# In ln w above the walkers' median: a point is neglected above the first, and counts for no more above the second.
_NEGLECTED, _HIGHEST = 2.5, 7.0


class Reminders:
    def __init__(self, size: int) -> None:
        """At most `size` points are kept, and as many recalled, at a time."""
        self._size = size
        self._batches: deque[Points] = deque(maxlen=_KEPT_BATCHES)

    @torch.no_grad()
    def exchange(self, walkers: Walkers, beta: float, recall: bool) -> torch.Tensor:
        """Keep the most neglected walkers, and move the best served ones to kept points that are neglected again.

        Unless `recall`, nothing is kept or moved. Returns the rows of the walkers that are now the most neglected.
        """
        generator, count = walkers.generator, len(walkers.points.log_p)
        picks = (
            random_rows(len(self._batches), _BATCHES_LOOKED_AT, generator).tolist() if recall and self._batches else []
        )
        pool = columns.join([walkers.points, *(self._batches[pick] for pick in set(picks))])
        excess = walkers.log_ratios(pool, beta)
        excess = (excess - excess[:count].median()).nan_to_num(0)
        scores = excess.clamp_max(_HIGHEST) - torch.empty_like(excess).exponential_(generator=generator).log()

        def neglected(rows: torch.Tensor) -> torch.Tensor:
            rows = rows[excess[rows] > _NEGLECTED]
            return rows[scores[rows].argsort(descending=True)[: self._size]]

        everyone = torch.arange(len(excess), device=excess.device)
        own, recalled = neglected(everyone[:count]), neglected(everyone[count:])
        if recall and len(own):
            self._batches.append(pool.take(own))
        everyone[excess[:count].argsort()[: len(recalled)]] = recalled
        rows = everyone[:count]
        walkers.points, excess, scores = pool.take(rows), excess[rows], scores[rows]
        return neglected(torch.arange(count, device=rows.device))
