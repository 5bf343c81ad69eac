"""The entry class: from an OpenMM System to a weighted Boltzmann ensemble."""

import os
from collections.abc import Callable, Iterator
from functools import cache as once
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import openmm
from openmm import app

from openmmfalcon import arguments, precision, quantities
from openmmfalcon.architectures import Architecture, check_architecture
from openmmfalcon.bias.fitting import DEFAULT_BIAS_FACTOR, DEFAULT_DRAWS, bias_force
from openmmfalcon.bias.forces import Implementation
from openmmfalcon.energy.devices import resolve_device
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.ensemble import Ensemble
from openmmfalcon.estimate import Estimate
from openmmfalcon.flow.grids import GRID_KINDS, time_grid
from openmmfalcon.inference import smc
from openmmfalcon.inference.cluster import check_executor
from openmmfalcon.inference.diagnostics import ModelDiagnostics
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.target import Target
from openmmfalcon.io.model_file import StoredModel, model_path, read_model, write_model
from openmmfalcon.io.trajectory import read_frames
from openmmfalcon.keeper import Keeper
from openmmfalcon.molecule.molecule import Molecule, perceive
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.progress import Progress, notify
from openmmfalcon.provenance import Provenance
from openmmfalcon.summary import summarise
from openmmfalcon.training.model import BaseModel

if TYPE_CHECKING:
    from openmmfalcon.io.torchscript import ExportedProposal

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
        architecture: "internal": a flow map on the soft torsions, and an exact stage for the rest. "cartesian": the
            FALCON paper's transformer, which needs a GPU beyond a few atoms. A `Cartesian` gives it other settings.
        energy: "auto" uses vector kernels wherever the Context confirms them; "context" never does.
        device: Where the model runs: "cpu", "cuda" or "cuda:1". The default is a CUDA Context's GPU, or else the CPU.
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
        architecture: Architecture = "internal",
        energy: Literal["auto", "context"] = "auto",
        device: Any = None,
        hold: Any = (),
        free: Any = (),
    ) -> None:
        check_architecture(architecture)
        arguments.check_choice(energy, "energy", ("auto", "context"))
        arguments.check_choice(cache, "cache", (True, False))
        seed = None if seed is None else arguments.whole_number(seed, "seed", least=0)
        self._snapshot = snapshot = Snapshot(system, positions, topology=topology, temperature=temperature)
        self._device, device_note = resolve_device(device, snapshot.platform)
        self._molecule = molecule = perceive(snapshot, hold=hold, free=free)
        self._keeper = Keeper(
            snapshot,
            molecule,
            once(partial(_scorer, snapshot, molecule, energy)),
            architecture=architecture,
            stored=model if model is None or isinstance(model, StoredModel) else read_model(model),
            seed=seed,
            cache=cache,
            device=self._device,
        )
        self._exported: ExportedProposal | None = None
        for note in filter(None, [device_note, *molecule.notes]):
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
        limit = None if time_limit is None else quantities.seconds(time_limit, "time_limit")
        arguments.check_choice(thorough, "thorough", (True, False))
        most = self._model.most_frames
        frames = None if trajectory is None else read_frames(trajectory, self._molecule, limit=most)
        self._snapshot.check_unchanged()
        self._exported = None
        self._keeper.train(frames, limit, thorough)
        return self

    def sample(
        self,
        n: int,
        *,
        steps: int | None = None,
        grid: str | None = None,
        refine: Refine = "auto",
        executor: Any = None,
    ) -> Ensemble:
        """Exactly `n` weighted conformations, fresh at each call.

        Args:
            steps: Jumps of the flow map. The default is the count that training found best.
            grid: Their times: "uniform", "edm", "cosine", "geometric" or "chebyshev". The default is the one that the
                model is tuned on.
            refine: False is plain importance sampling, and True adds sequential Monte Carlo. "auto" adds it where
                the plain weights are too uneven.
            executor: A `dask.distributed.Client`, whose workers make the draws. They are the same draws.
        """
        n = arguments.whole_number(n, "n")
        _check_options(steps, grid, refine, executor)
        arguments.check_fits_in_memory(n, self._molecule.n_particles)
        self._make_ready()
        record = self._model.record
        assert record.ess is not None
        (stream,) = self._keeper.sampling_seed.spawn(1)
        drawing, planning, picking = stream.spawn(3)
        target, times, heavy_shares = (
            self._target(),
            self._model.times(steps, grid),
            self._model.heavy_shares(steps, grid),
        )
        refined = record.ess < smc.LEAST_PLAIN_ESS if refine == "auto" else bool(refine)
        with Progress("Sampling") as progress:
            if refined:
                stages = smc.plan(target, times, planning)
                draws = smc.refine(target, n, times, stages, drawing, partial(progress.update, "SMC"), executor)
            else:
                if self._exported and executor is None and self._device.type == "cpu":
                    target.proposal = self._exported  # type: ignore[assignment]
                draws = draw(target, n, times, drawing, partial(progress.update, "drawing"), executor)
        return Ensemble(
            draws,
            temperature=self._snapshot.temperature,
            topology=self._molecule.topology,
            rng=np.random.default_rng(picking),
            origin=self._keeper.origin,
            streams=frozenset({f"{stream.entropy} {stream.spawn_key}"}),
            model=ModelDiagnostics(len(times) - 1, refined, record.round_trip_error, heavy_shares),
            provenance=Provenance.of(self._snapshot, self._molecule),
        )

    def batches(
        self,
        n: int,
        size: int = 100_000,
        *,
        steps: int | None = None,
        grid: str | None = None,
        refine: Refine = "auto",
        executor: Any = None,
    ) -> Iterator[Ensemble]:
        """`n` draws as independent ensembles of at most `size`, each made when it is asked for."""
        n, size = arguments.whole_number(n, "n"), arguments.whole_number(size, "size")
        _check_options(steps, grid, refine, executor)
        sample = partial(self.sample, steps=steps, grid=grid, refine=refine, executor=executor)
        return (sample(min(size, n - done)) for done in range(0, n, size))

    def sample_until(
        self,
        estimate: Callable[[Ensemble], Estimate],
        error: Any,
        *,
        max_draws: int = 5_000_000,
        steps: int | None = None,
        grid: str | None = None,
        refine: Refine = "auto",
        executor: Any = None,
    ) -> Ensemble:
        """Draw until `estimate(ensemble)` is supported, and its standard error is at most `error`.

        Raises `UnreliableEstimateError` if `max_draws` are not enough.
        """
        max_draws = arguments.whole_number(max_draws, "max_draws")
        sample = partial(self.sample, steps=steps, grid=grid, refine=refine, executor=executor)
        refined = partial(sample, refine=True) if refine == "auto" else None
        return precision.sample_until(sample, estimate, error, max_draws, refined)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, for `FalconSampler(system, model=path)`. It is trained first if need be."""
        self._snapshot.check_unchanged()
        arguments.check_file_can_be_made(model_path(path))
        if not self._keeper.is_trained:
            self._make_ready()
        write_model(path, self._model.stored())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one TorchScript file from noise to positions, `log_q` and sign. It is trained first if need be."""
        from openmmfalcon.io.torchscript import write_torchscript

        arguments.check_file_can_be_made(model_path(path))
        self._make_ready()
        write_torchscript(path, self._model, self._model.times(), self._snapshot.temperature)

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
        return summarise(self._model, self._snapshot.temperature, self._target().scorer.describe(self._device))

    @property
    def is_trained(self) -> bool:
        """Whether `sample` would take the model as it is. Its coverage check may still call for more training."""
        return self._keeper.is_trained

    @property
    def _model(self) -> BaseModel:
        return self._keeper.model

    def _target(self) -> Target:
        return self._keeper.target()

    def _make_ready(self) -> None:
        self._snapshot.check_unchanged()
        rounds = self._model.record.rounds
        try:
            self._keeper.make_ready()
        finally:
            if self._model.record.rounds != rounds:
                self._exported = None  # The file's code holds the weights as they were.


def _check_options(steps: int | None, grid: str | None, refine: Refine, executor: Any) -> None:
    arguments.check_choice(grid, "grid", (None, *GRID_KINDS))
    if steps is not None:
        time_grid(steps)
    arguments.check_choice(refine, "refine", ("auto", True, False))
    check_executor(executor)


def _scorer(snapshot: Snapshot, molecule: Molecule, mode: Literal["auto", "context"]) -> Scorer:
    return Scorer(
        snapshot.system,
        parameters=snapshot.parameters,
        positions=molecule.positions,
        mode=mode,
        platform=snapshot.platform,
    )
