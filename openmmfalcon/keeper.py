"""A sampler's model over its life: found in the cache or made anew, trained, checked and stored."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property

import numpy as np
import torch

from openmmfalcon.architectures import Architecture, ModelMaker
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.energy.virtual_sites import VirtualSites
from openmmfalcon.errors import FalconError
from openmmfalcon.estimate import thermal_energy
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.weights import Draws
from openmmfalcon.inference.workers import torch_generator
from openmmfalcon.io.cache import ModelCache
from openmmfalcon.io.model_file import StoredModel
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.training.base_trainer import BaseTrainer
from openmmfalcon.training.cartesian_model import CartesianModel
from openmmfalcon.training.cartesian_trainer import CartesianTrainer
from openmmfalcon.training.model import BaseModel
from openmmfalcon.training.trainer import Trainer


class Keeper:
    """`scorer` is called whenever energies are needed. A `stored` model is used instead of the cache."""

    def __init__(
        self,
        snapshot: Snapshot,
        molecule: Molecule,
        scorer: Callable[[], Scorer],
        *,
        architecture: Architecture,
        stored: StoredModel | None,
        seed: int | None,
        cache: bool,
        device: torch.device,
    ) -> None:
        self._snapshot, self._molecule, self._scorer = snapshot, molecule, scorer
        self._seed, self._caches, self._device = seed, cache, device
        weights_seed, self._training_seed, self.sampling_seed = np.random.SeedSequence(seed).spawn(3)
        target_name = snapshot.target_name
        self.origin = f"{target_name or uuid.uuid4()} {molecule.identity}"
        self._maker = ModelMaker(architecture, molecule, VirtualSites(snapshot.system), target_name)
        self._cache: ModelCache | None = None
        if cache and stored is None and target_name is not None:
            self._cache = ModelCache({"target": self.origin, "architecture": self._maker.key, "seed": seed})
        if stored is None:
            self._use(self._cached_model() or self._maker.untrained(torch_generator(weights_seed)))
        else:
            self._use(self._maker.restored(stored))
        # A model that the user has trained or named is used as it is, finished or not.
        self._chosen_by_user = stored is not None and self.model.record.ess is not None

    @property
    def is_trained(self) -> bool:
        return self._chosen_by_user or self.model.record.finished

    def target(self) -> Target:
        return Target(self.model.proposal, self._scorer(), thermal_energy(self._snapshot.temperature)._value)

    def train(self, frames: np.ndarray | None, time_limit: float | None, thorough: bool) -> None:
        """Train at the user's wish. A first call that asks for nothing more than the cache holds is already met."""
        with self._training() as trainer:
            if self._chosen_by_user or not self.is_trained or (time_limit and thorough) or frames is not None:
                try:
                    trainer.train(frames, time_limit, thorough)
                finally:
                    # Training that was interrupted leaves no ESS. One that was refused leaves the model as it was.
                    self._chosen_by_user &= self.model.record.ess is not None
        self._chosen_by_user = True

    def make_ready(self) -> None:
        """Train and check coverage, as far as that is still to do."""
        if self.is_trained and self.model.record.is_covered:
            return
        with self._training() as trainer:
            if not self.is_trained:
                trainer.train()
            trainer.ensure_coverage()

    @contextmanager
    def _training(self) -> Iterator[BaseTrainer]:
        """A trainer for the furthest model there is, while other jobs that want the same one wait."""
        with self._cache.training_lock() if self._cache else nullcontext(), torch.inference_mode(False):
            cached = None if self._chosen_by_user else self._cached_model()
            if cached and cached.record.rounds >= self.model.record.rounds:
                self._use(cached)
            if isinstance(self.model, CartesianModel):
                yield CartesianTrainer(self.target(), self.model, self._training_seed, self._checkpoint, self._teach)
            else:
                yield Trainer(self.target(), self.model, self._training_seed, self._checkpoint)

    @cached_property
    def _teacher(self) -> "Keeper":
        """The internal model of the same target, whose draws train and check a Cartesian one."""
        return Keeper(
            self._snapshot,
            self._molecule,
            self._scorer,
            architecture="internal",
            stored=None,
            seed=self._seed,
            cache=self._caches,
            device=self._device,
        )

    def _teach(self, n: int, seed: np.random.SeedSequence, time_limit: float | None) -> Draws:
        teacher = self._teacher
        if time_limit is None:
            teacher.make_ready()
        elif not teacher.is_trained:
            # Good enough to learn from. A coverage check and its repairs would overrun the limit.
            with teacher._training() as trainer:
                if not teacher.is_trained:
                    trainer.train(None, time_limit, thorough=False)
        return draw(teacher.target(), n, teacher.model.times(), seed)

    def _use(self, model: BaseModel) -> None:
        model.proposal.to(self._device)
        self.model = model

    def _cached_model(self) -> BaseModel | None:
        if self._cache and (stored := self._cache.load()):
            with suppress(FalconError):
                return self._maker.restored(stored)
        return None

    def _checkpoint(self) -> None:
        if self._cache:
            self._cache.store(self.model.stored())
