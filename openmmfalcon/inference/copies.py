"""Estimates from equally weighted copies, whose own weights say nothing about Z or about their parent's flaws."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from openmmfalcon.errors import UnreliableEstimateError
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.inference.weights import Draws, effective_count


@dataclass(frozen=True)
class Parent:
    """What copies remember of the `Estimator` of the draws that they were picked from, which can then be freed.

    Attributes:
        distinct_draws: Kish's count over the numbers of copies.
        reduced_free_energy: −ln Z and its error, or None if there is a `problem`.
    """

    problem: str | None
    tail_index: float
    ess: float
    distinct_draws: float
    reduced_free_energy: tuple[float, float] | None

    @classmethod
    def of(cls, estimator: Estimator, rows: np.ndarray) -> "Parent":
        """For copies of these rows."""
        free_energy = None if estimator.problem else estimator.free_energy()
        distinct = effective_count(np.bincount(rows))
        return cls(estimator.problem, estimator.tail_index, estimator.ess, distinct, free_energy)


class ResampledEstimator(Estimator):
    def __init__(self, draws: Draws, parent: Parent) -> None:
        super().__init__(draws)
        self._parent = parent

    @property
    def problem(self) -> str | None:
        return self._parent.problem or super().problem

    @property
    def tail_index(self) -> float:
        return self._parent.tail_index

    @cached_property
    def ess(self) -> float:
        return min(super().ess, self._parent.ess, self._parent.distinct_draws)

    def free_energy(self) -> tuple[float, float]:
        if self._parent.reduced_free_energy is None:
            raise UnreliableEstimateError(self.problem)
        return self._parent.reduced_free_energy
