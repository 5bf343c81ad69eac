"""The entry class: from an OpenMM System to a weighted Boltzmann ensemble."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import openmm
from openmm import app, unit

from openmmfalcon import arguments, precision
from openmmfalcon.bias.fitting import DEFAULT_BIAS_FACTOR, DEFAULT_DRAWS, bias_force
from openmmfalcon.bias.forces import Implementation
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.energy.virtual_sites import VirtualSites
from openmmfalcon.ensemble import Ensemble
from openmmfalcon.errors import FalconError
from openmmfalcon.estimate import Estimate
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.inference import smc
from openmmfalcon.inference.cluster import check_executor
from openmmfalcon.inference.diagnostics import ModelDiagnostics
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.workers import torch_generator
from openmmfalcon.io.cache import ModelCache
from openmmfalcon.io.model_file import StoredModel, model_path, read_model, write_model
from openmmfalcon.io.trajectory import read_frames
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.summary import summarise
from openmmfalcon.training.model import Model
from openmmfalcon.training.progress import Progress, notify
from openmmfalcon.training.trainer import Trainer

if TYPE_CHECKING:
    from openmmfalcon.io.torchscript import ExportedProposal

_MOST_FRAMES = 10_000
Refine = bool | Literal["auto"]


class FalconSampler:
    """A Boltzmann generator for one molecule. It trains on first use, from the System's energies alone.

    Args:
        system: A System, Context or Simulation. The last two supply positions, temperature and global parameters,
            and a Simulation its topology.
        positions: Any conformation of the molecule. It says which stereoisomer is meant.
        topology: Names for the atoms, and bonds that the System lacks.
        temperature: A Quantity, or kelvin. The default is the integrator's, or else 300 K.
        seed: Makes training and draws repeatable. Two seeds are two independent trainings.
        model: A file from `save`. One for another temperature or force field is a warm start.
        cache: Whether to keep trained models in the user's cache folder, or in `OPENMMFALCON_CACHE`.
        architecture: "internal": a flow map on the soft torsions, and an exact stage for the rest.
        energy: "auto" uses vector kernels wherever the Context confirms them; "context" never does.
        device: Where the model runs: None or "cpu".
        hold, free: Torsions to hold as in `positions`, or to sample, against the defaults. Each is four atoms or the
            two of its central bond, by index or by name.
    """

    def __init__(
        self,
        system: Any,
        positions: Any = None,
        *,
        topology: app.Topology | None = None,
        temperature: Any = None,
        seed: int | None = None,
        model: str | os.PathLike[str] | None = None,
        cache: bool = True,
        architecture: Literal["internal"] = "internal",
        energy: Literal["auto", "context"] = "auto",
        device: Any = None,
        hold: Any = (),
        free: Any = (),
    ) -> None:
        arguments.check_choice(architecture, "architecture", ("internal",))
        arguments.check_choice(energy, "energy", ("auto", "context"))
        arguments.check_choice(None if device is None else str(device), "device", (None, "cpu"))
        arguments.check_choice(cache, "cache", (True, False))
        seed = None if seed is None else arguments.whole_number(seed, "seed", least=0)
        self._energy = energy
        self._snapshot = snapshot = Snapshot(system, positions, topology=topology, temperature=temperature)
        self._molecule = molecule = perceive(snapshot, hold=hold, free=free)
        self._sites = VirtualSites(snapshot.system)
        weights_seed, self._training_seed, self._sampling_seed = np.random.SeedSequence(seed).spawn(3)

        self._target_name = snapshot.fingerprint and f"{snapshot.fingerprint} at {snapshot.temperature!r} K"
        self._origin = f"{self._target_name or uuid.uuid4()} {molecule.identity}"
        self._cache: ModelCache | None = None
        if cache and model is None and self._target_name is not None:
            self._cache = ModelCache({"target": self._origin, "architecture": architecture, "seed": seed})
        # A model that the user has trained or named is used as it is, finished or not.
        self._chosen_by_user = False
        self._exported: ExportedProposal | None = None
        if model is not None:
            stored = model if isinstance(model, StoredModel) else read_model(model)
            self._model = Model.restored(stored, molecule, self._sites, self._target_name)
            self._chosen_by_user = self._model.record.ess is not None
        else:
            self._model = self._cached_model() or Model.untrained(
                molecule, self._sites, self._target_name, torch_generator(weights_seed)
            )
        for note in molecule.notes:
            notify(note)

    @classmethod
    def from_torchscript(
        cls,
        system: Any,
        path: str | os.PathLike[str],
        positions: Any = None,
        *,
        topology: app.Topology | None = None,
        temperature: Any = None,
        seed: int | None = None,
        energy: Literal["auto", "context"] = "auto",
        device: Any = None,
    ) -> Self:
        """A sampler for a file from `export`. Such a file holds code, so load only one that you trust.

        The file says what is held, and gives a bare System its positions and temperature. Like `model`, it is a warm
        start for another temperature or force field, and is refused for another molecule.
        """
        from openmmfalcon.io.torchscript import read_torchscript

        file = read_torchscript(path)
        with file.arguments_for(system, positions, temperature) as known:
            sampler = cls(system, topology=topology, seed=seed, energy=energy, device=device, **known)
        sampler._exported = file.code_for(sampler._model)
        return sampler

    def train(self, trajectory: Any = None, *, time_limit: Any = None, thorough: bool = True) -> Self:
        """Train now, going on from the present model. `sample` does this by itself where it is needed.

        Args:
            trajectory: An mdtraj Trajectory, a file or files that mdtraj reads, or an array (frames, N, 3). It only
                shows where to look: the energies decide, so it may miss basins or have wrong populations.
            time_limit: Seconds. Training uses them all unless it stalls or the model is all but exact. By default
                it stops once more draws would pay better than more training.
            thorough: False makes `time_limit` only a cap on default training.
        """
        limit = None if time_limit is None else arguments.seconds(time_limit, "time_limit")
        frames = None if trajectory is None else read_frames(trajectory, self._molecule, limit=_MOST_FRAMES)
        self._snapshot.check_unchanged()
        with self._training() as trainer:
            if self._chosen_by_user or not self._model.record.finished or (limit and thorough) or frames is not None:
                self._chosen_by_user = False
                trainer.train(frames, limit, thorough)
        self._chosen_by_user = True
        return self

    def sample(self, n: int, *, steps: int | None = None, refine: Refine = "auto", executor: Any = None) -> Ensemble:
        """Exactly `n` weighted conformations, fresh at each call.

        Args:
            steps: Jumps of the flow map. The default is the count that training found best.
            refine: False is plain importance sampling, and True adds sequential Monte Carlo. "auto" adds it where
                the plain weights are too uneven.
            executor: A `dask.distributed.Client`, whose workers make the draws. They are the same draws.
        """
        n = arguments.whole_number(n, "n")
        steps = None if steps is None else arguments.whole_number(steps, "steps")
        arguments.check_choice(refine, "refine", ("auto", True, False))
        check_executor(executor)
        arguments.check_fits_in_memory(n, self._molecule.n_particles)
        self._snapshot.check_unchanged()
        self._make_ready()
        record = self._model.record
        assert record.ess is not None and record.heavy_shares is not None
        steps = steps or record.steps
        (stream,) = self._sampling_seed.spawn(1)
        drawing, planning, picking = stream.spawn(3)
        target, times = self._target(), time_grid(steps)
        refined = smc.is_needed(record.ess, record.heavy_shares[-1]) if refine == "auto" else bool(refine)
        with Progress("Sampling") as progress:
            if refined:
                stages = smc.plan(target, times, planning)
                draws = smc.refine(target, n, times, stages, drawing, partial(progress.update, "SMC"), executor)
            else:
                if self._exported and executor is None:
                    target.proposal = self._exported  # type: ignore[assignment]
                draws = draw(target, n, times, drawing, partial(progress.update, "drawing"), executor)
        return Ensemble(
            draws,
            temperature=self._snapshot.temperature,
            topology=self._molecule.topology,
            rng=np.random.default_rng(picking),
            origin=self._origin,
            streams=frozenset({f"{stream.entropy} {stream.spawn_key}"}),
            model=ModelDiagnostics(steps, refined, record.round_trip_error, record.heavy_shares),
        )

    def batches(
        self, n: int, size: int = 100_000, *, steps: int | None = None, refine: Refine = "auto", executor: Any = None
    ) -> Iterator[Ensemble]:
        """`n` draws as independent ensembles of at most `size`, each made when it is asked for."""
        n, size = arguments.whole_number(n, "n"), arguments.whole_number(size, "size")
        sample = partial(self.sample, steps=steps, refine=refine, executor=executor)
        return (sample(min(size, n - done)) for done in range(0, n, size))

    def sample_until(
        self,
        estimate: Callable[[Ensemble], Estimate],
        error: Any,
        *,
        max_draws: int = 5_000_000,
        steps: int | None = None,
        refine: Refine = "auto",
        executor: Any = None,
    ) -> Ensemble:
        """Draw until `estimate(ensemble)` is supported, and its standard error is at most `error`.

        Raises `UnreliableEstimateError` if `max_draws` are not enough.
        """
        max_draws = arguments.whole_number(max_draws, "max_draws")
        sample = partial(self.sample, steps=steps, refine=refine, executor=executor)
        return precision.sample_until(sample, estimate, error, max_draws)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, for `FalconSampler(system, model=path)`. It is trained first if need be."""
        self._snapshot.check_unchanged()
        arguments.check_file_can_be_made(model_path(path))
        if not self._is_trained:
            self._make_ready()
        write_model(path, self._model.stored())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one TorchScript file from noise to positions, `log_q` and sign. It is trained first if need be."""
        from openmmfalcon.io.torchscript import write_torchscript

        self._snapshot.check_unchanged()
        arguments.check_file_can_be_made(model_path(path))
        self._make_ready()
        write_torchscript(path, self._model, time_grid(self._model.record.steps), self._snapshot.temperature)

    def bias_force(
        self,
        torsions: Any = None,
        *,
        bias_factor: float = DEFAULT_BIAS_FACTOR,
        draws: int = DEFAULT_DRAWS,
        topology: app.Topology | None = None,
        atoms: Any = None,
        periodic: bool | None = None,
        implementation: Implementation = "auto",
    ) -> openmm.Force:
        """The force kT (1 − 1/γ) ln(q + ε), where q is the density of up to three torsions. It flattens their barriers.

        Its `bias` attribute is a `TorsionBias`, whose `unbiasing_weights` undo it.

        Args:
            torsions: Each is four atoms or the two of its central bond, by index or by name. By default the slowest.
            bias_factor: γ. Barriers become γ times as low.
            draws: How many conformations q is fitted to.
            topology, atoms, periodic, implementation: The System that it is for, as in `TorsionBias.force`.
        """
        self._snapshot.check_unchanged()
        return bias_force(
            self.sample, self._molecule, torsions, bias_factor, topology, atoms, periodic, implementation, draws
        )

    def summary(self) -> str:
        """What is held and what is sampled, the temperature, the scorer, the device and the state of the model."""
        return summarise(self._model, self._snapshot.temperature, self._scorer.describe())

    @property
    def _is_trained(self) -> bool:
        return self._chosen_by_user or self._model.record.finished

    @cached_property
    def _scorer(self) -> Scorer:
        snapshot = self._snapshot
        return Scorer(
            snapshot.system,
            parameters=snapshot.parameters,
            positions=self._molecule.positions,
            mode=self._energy,
            platform=snapshot.platform,
        )

    def _target(self) -> Target:
        kt = unit.MOLAR_GAS_CONSTANT_R * self._snapshot.temperature * unit.kelvin
        return Target(self._model.proposal, self._scorer, kt.value_in_unit(unit.kilojoule_per_mole))

    def _make_ready(self) -> None:
        if self._is_trained and self._model.record.is_covered:
            return
        with self._training() as trainer:
            if not self._is_trained:
                trainer.train()
            trainer.ensure_coverage()

    @contextmanager
    def _training(self) -> Iterator[Trainer]:
        """A trainer for the furthest model there is, while other jobs that want the same one wait."""
        self._exported = None  # The file's code holds the weights as they were.
        with self._cache.training_lock() if self._cache else nullcontext():
            cached = None if self._chosen_by_user else self._cached_model()
            if cached and cached.record.rounds >= self._model.record.rounds:
                self._model = cached
            yield Trainer(self._target(), self._model, self._training_seed, self._checkpoint)

    def _cached_model(self) -> Model | None:
        if self._cache and (stored := self._cache.load()):
            with suppress(FalconError):
                return Model.restored(stored, self._molecule, self._sites, self._target_name)
        return None

    def _checkpoint(self) -> None:
        if self._cache:
            self._cache.store(self._model.stored())
