"""Weighted conformations, and what can be estimated from them."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import openmm
from openmm import app, unit

from openmmfalcon import arguments
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.estimate import Estimate, in_kj_per_mol, split_units
from openmmfalcon.inference.diagnostics import Diagnostics, ModelDiagnostics
from openmmfalcon.inference.estimators import Estimator, ResampledEstimator
from openmmfalcon.inference.weights import (
    MAX_NEGATIVE_SHARE,
    Draws,
    concatenate,
    effective_count,
    negative_share,
    scaled_weights,
    systematic_resample,
)
from openmmfalcon.seeding import seed_simulation

if TYPE_CHECKING:
    import mdtraj


class Ensemble:
    """Conformations with weights that make them a Boltzmann ensemble. `FalconSampler.sample` returns one.

    The rows alone are not Boltzmann distributed: use the estimators, `weights` or `resample`. Arrays are read-only.
    An estimate that the draws cannot support raises `UnreliableEstimateError`.
    """

    def __init__(
        self,
        draws: Draws,
        *,
        temperature: float,
        topology: app.Topology,
        rng: np.random.Generator,
        origin: str,
        streams: frozenset[str],
        model: ModelDiagnostics,
    ) -> None:
        """Take over `draws` without copying. `origin` names the target and `streams` the random streams used."""
        self._draws = draws
        self._temperature = temperature
        self._topology = topology
        self._rng = rng
        self._origin = origin
        self._streams = streams
        self._model = model
        self._estimator = Estimator(draws, model.unseen_share(len(draws)))

    @classmethod
    def merge(cls, ensembles: Iterable["Ensemble"]) -> "Ensemble":
        """Join independent ensembles of one System, at one temperature and held configuration, in the order given."""
        parts = list(ensembles) if isinstance(ensembles, Iterable) else []
        if not parts or not all(isinstance(part, Ensemble) for part in parts):
            raise FalconError("merge needs a list of one or more Ensembles: Ensemble.merge([a, b]).")
        if len({(part._origin, part._temperature) for part in parts}) > 1:
            raise FalconError(
                "These ensembles differ in System, global parameters, temperature or held configuration, so their "
                "weights do not compare. Merge only ensembles of one target."
            )
        if any(isinstance(part._estimator, ResampledEstimator) for part in parts):
            raise FalconError("A resampled ensemble holds copies and cannot be merged. Merge first, then resample.")
        streams = frozenset().union(*(part._streams for part in parts))
        if len(streams) < sum(len(part._streams) for part in parts) or len(set(parts)) < len(parts):
            raise FalconError(
                "These ensembles share draws, which would count twice and shrink the error bars falsely. "
                "Merge the results of separate sample() calls on one sampler, or of samplers with different seeds."
            )
        arguments.check_fits_in_memory(sum(map(len, parts)), parts[0]._draws.positions.shape[1])
        models = [part._model for part in parts]
        shares = [model.heavy_shares for model in models if model.heavy_shares]
        worst = ModelDiagnostics(
            steps=min(model.steps for model in models),
            refined=any(model.refined for model in models),
            round_trip_error=_largest(model.round_trip_error for model in models),
            heavy_shares=np.max(shares, 0).tolist() if shares else None,
        )
        return parts[0]._derive(concatenate([part._draws for part in parts]), streams, worst)

    def __len__(self) -> int:
        return len(self._draws)

    def __repr__(self) -> str:
        return (
            f"<Ensemble of {len(self):,} conformations of {self._draws.positions.shape[1]} particles "
            f"at {self._temperature:g} K, ESS {self.ess:,.0f} ({self.ess_fraction:.1%})>"
        )

    @property
    def positions(self) -> unit.Quantity:
        """(n, N, 3) in nm, in the System's particle order."""
        return unit.Quantity(_read_only(self._draws.positions), unit.nanometer)

    @property
    def potential_energies(self) -> unit.Quantity:
        """(n,) in kJ/mol."""
        return unit.Quantity(_read_only(self._draws.energies), unit.kilojoule_per_mole)

    @property
    def temperature(self) -> unit.Quantity:
        return unit.Quantity(self._temperature, unit.kelvin)

    @property
    def topology(self) -> app.Topology:
        return self._topology

    @property
    def weights(self) -> np.ndarray:
        """(n,) float64 weights that sum to 1. They are negative where the flow map folds."""
        return _read_only(self._estimator.weights)

    @property
    def log_weights(self) -> np.ndarray:
        """(n,) logs of the weights' sizes, unnormalised; −inf for a zero weight."""
        return _read_only(self._draws.log_weights)

    @property
    def ess(self) -> float:
        """The effective number of independent draws. No weight is clipped, and copies do not count twice."""
        return self._estimator.ess

    @property
    def ess_fraction(self) -> float:
        return self.ess / len(self)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """The health of the weights and of the model. Print it for a summary."""
        sizes = scaled_weights(self._draws.log_weights)
        return Diagnostics(
            draws=len(self),
            ess=self.ess,
            largest_weight=float(1 / sizes.sum()) if sizes.any() else 0.0,
            tail_index=self._estimator.tail_index,
            negative_share=self._negative_share,
            zero_share=float(np.isneginf(self._draws.log_weights).mean()),
            problem=self._estimator.problem,
            steps=self._model.steps,
            refined=self._model.refined,
            round_trip_error=self._model.round_trip_error,
            coverage=self._model.coverage,
        )

    def average(self, values: Any) -> Estimate:
        """The Boltzmann average of `values`, of shape (n, ...), which may carry units.

        A boolean mask gives its state's population, and raises if the state is empty or barely visited. One that is
        true for every draw gives exactly 1, with an error that bounds what may have been missed. Values at draws of
        weight zero are ignored, NaN included.
        """
        array, units = split_units(values)
        if array.dtype.kind not in "biuf":
            raise FalconError(f"average needs real numbers or booleans, not values of type {array.dtype}.")
        if array.shape[:1] != (len(self),):
            raise FalconError(f"average needs one row for each draw, shape ({len(self)}, ...), but got {array.shape}.")
        value, error = np.empty(array.shape[1:]), np.empty(array.shape[1:])
        for index in np.ndindex(value.shape):
            name = f"values[:, {', '.join(map(str, index))}]" if index else "the values"
            value[index], error[index] = self._estimator.average(array[:, *index], name)
        results = (value, error) if value.ndim else (float(value), float(error))
        return Estimate(*(result if units is None else unit.Quantity(result, units) for result in results))

    def free_energy_difference(self, a: Any, b: Any) -> Estimate:
        """F(b) − F(a) = −kT ln(p_b / p_a) in kJ/mol, for boolean masks of shape (n,)."""
        value, error = self._estimator.free_energy_difference(self._mask(a, "a"), self._mask(b, "b"))
        return in_kj_per_mol(value, error, self._temperature)

    def free_energy(self) -> Estimate:
        """−kT ln Z in kJ/mol.

        Z integrates exp(−U/kT) over the held configuration, with lengths in nm and atoms labelled, per unit volume of
        translation and with the 8π² of rotation. It compares between Systems with the same atoms, constraints and held
        configuration. Across temperatures, compare F/kT.
        """
        return in_kj_per_mol(*self._estimator.free_energy(), self._temperature)

    def resample(self, n: int) -> "Ensemble":
        """`n` equally weighted conformations in random order, for tools that know no weights. Some may be copies."""
        n = arguments.whole_number(n, "The number of conformations")
        arguments.check_fits_in_memory(n, self._draws.positions.shape[1])
        rows = self._rng.permutation(self._pick(n))
        parent = self._draws
        draws = Draws(
            parent.positions[rows],
            parent.energies[rows],
            np.full(n, self._estimator.log_z),
            np.ones(n, dtype=np.int8),
            rows if parent.families is None else parent.families[rows],
        )
        resampled = self._derive(draws, self._streams, self._model)
        resampled._estimator = ResampledEstimator(draws, self._estimator, effective_count(np.bincount(rows)))
        return resampled

    def seed(self, simulation: app.Simulation | openmm.Context) -> None:
        """Put a conformation, drawn by weight afresh at each call, and thermal velocities into `simulation`."""
        seed_simulation(simulation, self._draws.positions[self._pick(1)[0]], self._temperature, self._rng)

    def to_mdtraj(self) -> "mdtraj.Trajectory":
        """A copy of every conformation, zero weights included, so that frame i has weight `weights[i]`."""
        import mdtraj

        # mdtraj superposes and centres in place.
        return mdtraj.Trajectory(self._draws.positions.copy(), mdtraj.Topology.from_openmm(self._topology))

    @cached_property
    def _negative_share(self) -> float:
        return negative_share(self._draws.log_weights, self._draws.signs)

    def _pick(self, n: int) -> np.ndarray:
        if self._negative_share > MAX_NEGATIVE_SHARE:
            raise UnreliableEstimateError(
                f"Negative weights are {self._negative_share:.2g} of the total, above the limit of "
                f"{MAX_NEGATIVE_SHARE:g}, so conformations picked by weight would be biased. Sample with more steps, "
                "or train for longer. Averages and free energies keep the signs and are not affected."
            )
        return systematic_resample(self._estimator.weights, n, self._rng)

    def _derive(self, draws: Draws, streams: frozenset[str], model: ModelDiagnostics) -> "Ensemble":
        return Ensemble(
            draws,
            temperature=self._temperature,
            topology=self._topology,
            rng=self._rng.spawn(1)[0],
            origin=self._origin,
            streams=streams,
            model=model,
        )

    def _mask(self, state: Any, name: str) -> np.ndarray:
        mask = np.asarray(state)
        if mask.dtype != bool or mask.shape != (len(self),):
            raise FalconError(
                f"State {name} must be a boolean mask of shape ({len(self)},), such as phi[:, 0] > 0, "
                f"but it has type {mask.dtype} and shape {mask.shape}."
            )
        return mask


def _read_only(array: np.ndarray) -> np.ndarray:
    # Unlike a view's flag, a read-only buffer cannot be made writable again.
    return np.asarray(array.data.toreadonly())


def _largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
