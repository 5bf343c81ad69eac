"""Weighted conformations, and what can be estimated from them."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import openmm
from openmm import app, unit

from openmmfalcon import arguments
from openmmfalcon.analysis.averages import average
from openmmfalcon.analysis.conformer_table import ConformerTable
from openmmfalcon.analysis.conformers import find_conformers
from openmmfalcon.analysis.derived import derive
from openmmfalcon.analysis.surface import Surface, free_energy_surface
from openmmfalcon.contents import Contents, merged, resampled, subset
from openmmfalcon.ensemble_file import read_ensemble, write_ensemble
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.estimate import Estimate, in_kj_per_mol
from openmmfalcon.inference.diagnostics import Diagnostics
from openmmfalcon.inference.weights import (
    MAX_NEGATIVE_SHARE,
    Draws,
    negative_share,
    scaled_weights,
    systematic_resample,
)
from openmmfalcon.io.frames import write_frames
from openmmfalcon.io.paths import file_path
from openmmfalcon.seeding import Seeds, make_seeds, seed_simulation

if TYPE_CHECKING:
    import mdtraj


class Ensemble:
    """Conformations with weights that make them a Boltzmann ensemble. `FalconSampler.sample` returns one.

    The rows alone are not Boltzmann distributed: use the estimators, `weights` or `resample`. Arrays are read-only.
    An estimate that the draws cannot support raises `UnreliableEstimateError`.
    """

    def __init__(self, draws: Draws, *, rng: np.random.Generator, **context: Any) -> None:
        """Take over `draws` without copying. `context` is the other fields of `Contents`."""
        self._contents = contents = Contents(draws, **context)
        self._draws, self._temperature, self._rng = draws, contents.temperature, rng
        self._estimator = contents.estimator()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, seed: int | None = None) -> "Ensemble":
        """Read a file from `save`, which runs no code.

        `seed` makes later picks repeatable. Without one, jobs that load the same file start from different draws.
        """
        rng = np.random.default_rng(None if seed is None else arguments.whole_number(seed, "seed", least=0))
        return cls(**vars(read_ensemble(path)), rng=rng)

    @classmethod
    def merge(cls, ensembles: Iterable["Ensemble"]) -> "Ensemble":
        """Join independent ensembles of one System, at one temperature and held configuration, in the order given."""
        parts = list(ensembles) if isinstance(ensembles, Iterable) else []
        if not parts or not all(isinstance(part, Ensemble) for part in parts):
            raise FalconError("merge needs a list of one or more Ensembles: Ensemble.merge([a, b]).")
        return parts[0]._offspring(merged([part._contents for part in parts]))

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
        return self._contents.topology

    @property
    def provenance(self) -> dict[str, Any]:
        """The packages' versions, the System's fingerprint and parameters, what is held, and the random streams."""
        known = self._contents.provenance
        return (known.describe(self.topology) if known else {}) | {"streams": sorted(self._contents.streams)}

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
        sizes, model = scaled_weights(self._draws.log_weights), self._contents.model
        return Diagnostics(
            draws=len(self),
            ess=self.ess,
            largest_weight=float(1 / sizes.sum()) if sizes.any() else 0.0,
            tail_index=self._estimator.tail_index,
            negative_share=self._negative_share,
            zero_share=float(np.isneginf(self._draws.log_weights).mean()),
            problem=self._estimator.problem,
            steps=model.steps,
            refined=model.refined,
            round_trip_error=model.round_trip_error,
            coverage=model.coverage,
            reweighted=model.reweighted,
        )

    def average(self, values: Any) -> Estimate:
        """The Boltzmann average of `values`, of shape (n, ...), which may carry units.

        A boolean mask gives its state's population, and raises if the state is empty or barely visited. One that is
        true for every draw gives exactly 1, with an error that bounds what may have been missed. Values at draws of
        weight zero are ignored, NaN included.
        """
        return average(self, values)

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

    def derive(self, function: Callable[..., Any], *values: Any) -> Estimate:
        """`function` of the averages of `values`, with an error that keeps their correlation.

        Each of `values` is as for `average`. An NOE distance is `derive(lambda mean: mean ** (-1 / 6), r**-6)`.
        """
        return derive(self, function, *values)

    def free_energy_surface(
        self, x: Any, y: Any = None, *, bins: Any = None, range: Any = None, periodic: Any = False
    ) -> Surface:
        """The free energy along one or two variables of shape (n,), with an error in each bin.

        `bins` is a count or the edges, `range` is (low, high), and `periodic` wraps a variable into its range, by
        default a full turn. With two variables each may be a pair. Bins that the draws cannot support are NaN.
        """
        return free_energy_surface(self, x, y, bins=bins, range=range, periodic=periodic)

    def conformers(
        self, *, torsions: Any = None, barrier: Any = None, merge_mirror_images: bool = True
    ) -> ConformerTable:
        """The conformer states, most populated first, with symmetry-equivalent ones merged. Print it for a table.

        A state is a choice of well for each torsion, ring pucker and inverting centre, or only for those of `torsions`.
        Wells are distinct if a free energy of `barrier`, by default kT, separates them.
        """
        return find_conformers(self, torsions=torsions, barrier=barrier, merge_mirror_images=merge_mirror_images)

    def reweight(
        self,
        system: Any = None,
        *,
        temperature: Any = None,
        refine: bool | Literal["auto"] = "auto",
        max_energy_calls: int | None = None,
        bridge_size: int = 4096,
    ) -> "Ensemble":
        """This molecule's ensemble under another System, at another temperature, or both.

        The new target is searched for basins that these draws lack. Where it can be reached neither by new weights
        nor by a bridge, this raises `UnreliableEstimateError`.

        Args:
            system: A System, Context or Simulation with the same atoms, constraints and held configuration.
            temperature: The default is that of `system`'s thermostat, or else this ensemble's.
            refine: False only gives the draws new weights, and True always bridges by SMC, which makes new draws.
                "auto" bridges where the new weights are too uneven or a basin is missing.
            max_energy_calls: The most conformations that the new System may score.
            bridge_size: The most draws that a bridge makes.
        """
        from openmmfalcon.reweighting import reweighted

        return self._offspring(
            reweighted(self._contents, system, temperature, refine, max_energy_calls, bridge_size, self._rng)
        )

    def free_energy_change(self, *, reduced: bool = False) -> Estimate:
        """F of this reweighted ensemble less F of the one that it came from, in kJ/mol.

        The two share draws, so this error is smaller than that of their `free_energy()` values. With `reduced` it is
        the change in F/kT, a plain number, and only that compares across temperatures.
        """
        source = self._contents.source
        if source is None:
            raise FalconError("free_energy_change needs the result of reweight, or a merge of such, before resampling.")
        if source.temperature != self._temperature and not reduced:
            raise FalconError(
                f"Free energies at {source.temperature:g} K and {self._temperature:g} K do not compare. "
                "Pass reduced=True for the change in F/kT."
            )
        value, error = self._estimator.free_energy_change(source.log_weights, source.signs)
        return Estimate(value, error) if reduced else in_kj_per_mol(value, error, self._temperature)

    def resample(self, n: int) -> "Ensemble":
        """`n` equally weighted conformations in random order, for tools that know no weights. Some may be copies."""
        n = arguments.whole_number(n, "The number of conformations")
        arguments.check_fits_in_memory(n, self._draws.positions.shape[1])
        return self._offspring(resampled(self._contents, self._estimator, self._pick(n)))

    def seed(self, simulation: app.Simulation | openmm.Context) -> None:
        """Put a conformation, drawn by weight afresh at each call, and thermal velocities into `simulation`."""
        seed_simulation(simulation, self._draws.positions[self._pick(1)[0]], self._temperature, self._rng)

    def seeds(self, simulation: app.Simulation | openmm.Context, n: int) -> Seeds:
        """`n` equally weighted States for `setState`, each as `seed` would make it. `simulation` is left as it was."""
        rows = self._pick(arguments.whole_number(n, "The number of seeds"))
        return make_seeds(simulation, self._draws.positions, rows, self._temperature, self._rng)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole ensemble, for `Ensemble.load`. A failure leaves any earlier file intact."""
        write_ensemble(path, self._contents)

    def write_trajectory(self, path: str | os.PathLike[str], *, resample: int | None = None) -> list[Path]:
        """Write a DCD, XTC or PDB file, and return the paths written. A failure leaves any earlier files intact.

        By default it holds every draw, and `<path>.weights.csv` their weights. With `resample`, it holds that many
        equally weighted conformations.
        """
        file = file_path(path, "trajectory")
        if resample is not None:
            return self.resample(resample).write_trajectory(file)
        return write_frames(file, self._draws, self.weights, self.topology, weighted=self._contents.parent is None)

    def to_mdtraj(self) -> "mdtraj.Trajectory":
        """A copy of every conformation, zero weights included, so that frame i has weight `weights[i]`."""
        import mdtraj

        arguments.check_fits_in_memory(len(self), self._draws.positions.shape[1])
        # mdtraj superposes and centres in place.
        return mdtraj.Trajectory(self._draws.positions.copy(), mdtraj.Topology.from_openmm(self.topology))

    @cached_property
    def _negative_share(self) -> float:
        return negative_share(self._draws.log_weights, self._draws.signs)

    def _pick(self, n: int) -> np.ndarray:
        """`n` rows by weight, in random order."""
        if self._negative_share > MAX_NEGATIVE_SHARE:
            raise UnreliableEstimateError(
                f"Negative weights are {self._negative_share:.2g} of the total, above the limit of "
                f"{MAX_NEGATIVE_SHARE:g}, so conformations picked by weight would be biased. Sample with more steps, "
                "or train for longer. Averages and free energies keep the signs and are not affected."
            )
        return self._rng.permutation(systematic_resample(self._estimator.weights, n, self._rng))

    def _offspring(self, contents: Contents) -> "Ensemble":
        return Ensemble(**vars(contents), rng=self._rng.spawn(1)[0])

    def _subset(self, rows: np.ndarray) -> "Ensemble":
        return Ensemble(**vars(subset(self._contents, rows)), rng=self._rng)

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
