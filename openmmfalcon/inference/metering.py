"""A scorer with a budget of energy calls."""

import math
import threading

from torch import Tensor

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.errors import UnreliableEstimateError


class MeteredScorer(Scorer):
    """Scores at most `left` more conformations."""

    left = math.inf
    _counting = threading.Lock()

    def energies(self, positions: Tensor, threads: int | None = None, *, exact: bool = True) -> Tensor:
        self._spend(len(positions))
        return super().energies(positions, threads, exact=exact)

    def energies_and_forces(
        self, positions: Tensor, threads: int | None = None, *, exact: bool = True
    ) -> tuple[Tensor, Tensor]:
        self._spend(len(positions))
        return super().energies_and_forces(positions, threads, exact=exact)

    def _spend(self, calls: int) -> None:
        with self._counting:
            if calls > self.left:
                raise UnreliableEstimateError("The energy calls ran out. Raise max_energy_calls.")
            self.left -= calls
