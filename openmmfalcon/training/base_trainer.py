"""What the trainers of both architectures share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic

import numpy as np

from openmmfalcon.errors import UnreliableEstimateError
from openmmfalcon.inference.target import Target
from openmmfalcon.progress import notify
from openmmfalcon.training.model import BaseModel

_SECONDS_BETWEEN_CHECKPOINTS = 20.0


class BaseTrainer(ABC):
    """Improves `model` in place. `checkpoint` is called whenever it is worth storing."""

    _repairs = 2
    _last_resort = "the molecule is too flexible for this method"

    def __init__(
        self, target: Target, model: BaseModel, seed: np.random.SeedSequence, checkpoint: Callable[[], None]
    ) -> None:
        self._target, self._molecule, self._record = target, model.molecule, model.record
        self._seed, self._checkpoint = seed, checkpoint
        self._stored_at = monotonic()

    @abstractmethod
    def train(self, frames: np.ndarray | None = None, time_limit: float | None = None, thorough: bool = True) -> None:
        """Go on from the present model. Unless `thorough`, `time_limit` only caps the default training."""

    def ensure_coverage(self) -> None:
        """Check coverage unless that is known, and train on while it fails."""
        for repairs_left in range(self._repairs, -1, -1):
            uncovered = (self._record.heavy_shares or self._check_coverage())[-1]
            if self._record.is_covered:
                return
            if not repairs_left:
                raise UnreliableEstimateError(
                    f"Independent walkers find about {uncovered:.0%} of the distribution in states that the model all "
                    "but never proposes, so its answers would be wrong. Train for longer with train(time_limit=...). "
                    f"If that does not help, {self._last_resort}."
                )
            notify(f"The model all but misses about {uncovered:.0%} of the distribution, so training goes on.")
            self.train()

    @abstractmethod
    def _check_coverage(self) -> list[float]:
        """Measure, record and store the heavy shares."""

    def _checkpoint_if_due(self) -> None:
        if monotonic() - self._stored_at > _SECONDS_BETWEEN_CHECKPOINTS:
            self._checkpoint()
            self._stored_at = monotonic()

    def _next_seed(self) -> np.random.SeedSequence:
        # The round count keeps a resumed training from repeating the first one's draws.
        (child,) = self._seed.spawn(1)
        return np.random.SeedSequence(child.entropy, spawn_key=(*child.spawn_key, self._record.rounds))
