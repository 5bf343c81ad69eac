"""A scorer with a budget of energy calls."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.errors import UnreliableEstimateError

_AUDITED = 3
CALLS_OF_AN_AUDIT = 4 * _AUDITED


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

    def confirms(self, positions: np.ndarray, energies: np.ndarray, log_weights: np.ndarray) -> bool:
        """Whether the Context agrees on a few draws. If not, the kernels at fault are not used again."""
        rows = telling_rows(log_weights)
        return not len(rows) or self.audit(torch.tensor(positions[rows]), torch.tensor(energies[rows]))

    def _spend(self, calls: int) -> None:
        with self._counting:
            if calls > self.left:
                raise UnreliableEstimateError("The energy calls ran out. Raise max_energy_calls.")
            self.left -= calls


def telling_rows(log_weights: np.ndarray) -> np.ndarray:
    """The heaviest few, and the first few that have any weight, which are as random as any."""
    rows = np.flatnonzero(log_weights > -np.inf)
    few = min(_AUDITED, len(rows))
    return np.union1d(rows[:few], rows[np.argpartition(log_weights[rows], -few)[-few:]]) if few else rows
