"""The two ways to carry draws over to another target, new weights and an SMC bridge, and the verdict on each."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from openmmfalcon.contents import Contents
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.energy.virtual_sites import VirtualSites
from openmmfalcon.errors import FalconError
from openmmfalcon.estimate import thermal_energy
from openmmfalcon.inference import bridge, sightings
from openmmfalcon.inference.auditing import CALLS_OF_AN_AUDIT, is_confirmed, telling_rows
from openmmfalcon.inference.diagnostics import MAX_UNCOVERED
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.inference.importance import batch_size
from openmmfalcon.inference.metering import MeteredScorer
from openmmfalcon.inference.passage import Passage
from openmmfalcon.inference.scouts import scout
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.thinning import count_families, thin
from openmmfalcon.inference.weights import Draws
from openmmfalcon.inference.workers import Workers
from openmmfalcon.machine import allowed_threads
from openmmfalcon.model.designer import design_model
from openmmfalcon.model.proposal import Proposal
from openmmfalcon.new_target import NewTarget
from openmmfalcon.progress import Progress
from openmmfalcon.provenance import Provenance
from openmmfalcon.training.harmonic_start import start_harmonic
from openmmfalcon.training.learner import Effort

# Perceiving the molecule and timing the platforms take at most so many calls, and some for each held torsion's barrier.
_SETUP_CALLS, _CALLS_OF_A_BARRIER = 16, 4
_FEWEST_WALKERS, _MOST_SCOUTS = 24, 4096
_POPULATIONS, _SMALLEST_POPULATION, FEWEST_PARTICLES = 64, 16, 256
_PILOT_SIZES, _USUAL_STAGES = (32, 512), 12
# Sweeps at each stage of a first and a second attempt. Rings and folds change so rarely that a minor state would lag.
_SWEEPS, _SWEEPS_IF_SLOW = (1, 4), (4, 12)


class NoBridgeError(Exception):
    """A bridge cannot be tried."""


class Attempt(NamedTuple):
    """Draws of the new target, the same rows under the old one, and why they cannot be trusted, or None."""

    draws: Draws
    before: Draws
    method: str
    ess: float
    missed: float
    problem: str | None


class Attempts:
    """Making one searches the new target for basins. `calls` is the budget of energy calls for that and all attempts.

    Attributes:
        has_old_system: Whether the draws' own energies can be computed again, which a bridge needs.
    """

    def __init__(
        self,
        old: Contents,
        known: Provenance,
        new: NewTarget,
        calls: float,
        rng: np.random.Generator,
        progress: Progress,
    ) -> None:
        self._draws, self._new, self._rng, self._progress = old.draws, new, rng, progress
        self._seed = np.random.SeedSequence(rng.integers(2**63, size=2).tolist())
        snapshot = new.snapshot
        self._scorer = MeteredScorer(
            snapshot.system, parameters=snapshot.parameters, positions=known.start, platform=snapshot.platform
        )
        self._scorer.left = calls - _SETUP_CALLS - _CALLS_OF_A_BARRIER * len(known.held.torsions)
        self._design = design_model(new.molecule)
        proposal = Proposal(self._design, new.molecule, VirtualSites(snapshot.system), torch.Generator())
        for parameter in proposal.stiff.parameters():
            parameter.data.zero_()
        self._old_kt, kt = (thermal_energy(each)._value for each in (old.temperature, snapshot.temperature))
        target, old_scorer = Target(proposal, self._scorer, kt), self._find_old_scorer(known)
        self.has_old_system = old_scorer is not None
        self._passage = Passage(Target(proposal, old_scorer, self._old_kt) if old_scorer else target, target)
        self._is_slow = self._design.zmatrix.has_rings_or_inversions or self._design.zmatrix.may_fold
        self._sweeps = _SWEEPS_IF_SLOW if self._is_slow else _SWEEPS
        self._found = self._search()

    @property
    def calls_left(self) -> float:
        return self._scorer.left

    @property
    def calls_of_a_small_bridge(self) -> int:
        return FEWEST_PARTICLES * _USUAL_STAGES * self._sweeps[0] * self._passage.calls_of_a_sweep

    @cached_property
    def _families(self) -> int:
        return count_families(self._draws)

    def _find_old_scorer(self, known: Provenance) -> Scorer | None:
        """One that gives the draws' own energies. A PythonForce may have changed since, or been passed again."""
        if self._new.keeps_system and known.fingerprint:
            return self._scorer
        rows = telling_rows(self._draws.log_weights)
        positions, energies = torch.tensor(self._draws.positions[rows]), self._draws.energies[rows]
        if self._new.keeps_system or (system := known.usable_system()) is None:
            scorer: Scorer = self._scorer
        else:
            scorer = Scorer(system, parameters=known.parameters, positions=known.start)
        return scorer if np.allclose(scorer.energies(positions).numpy(), energies, rtol=1e-6, atol=0.05) else None

    def _search(self) -> list[sightings.Sightings]:
        passage, molecule, zmatrix = self._passage, self._new.molecule, self._design.zmatrix
        old, new, (seed,) = passage.old, passage.new, self._seed.spawn(1)
        with_dynamics, allowed = self._is_slow, self._scorer.left / 3
        usual = Effort.for_cost(self._scorer.context_seconds).group_size * min(max(1, new.proposal.n_soft // 7), 3)
        each = sightings.calls_of_a_walker(passage, with_dynamics)
        size = int(min(usual, allowed / each))
        if size < _FEWEST_WALKERS and old.scorer is new.scorer:
            raise FalconError(
                "The search for missed basins has no cheaper System to run on, and needs a max_energy_calls of about "
                f"{3 * (_FEWEST_WALKERS + 1) * each:,}."
            )

        def run() -> list[sightings.Sightings]:
            curved_by = new.scorer if allowed == math.inf else old.scorer
            start_harmonic(Target(new.proposal, curved_by, new.kt), zmatrix, molecule.positions)
            if size >= _FEWEST_WALKERS:
                return sightings.search(passage, molecule, size, with_dynamics, seed)
            return [scout(passage, molecule, int(min(allowed, _MOST_SCOUTS)), seed)]

        self._progress.update("searching for basins", 0.0)
        with Workers(1) as workers:
            return workers.run(run)[0]

    def direct(self, calls: float) -> Attempt:
        """New weights for the draws, or for as many as `calls` can score."""
        before, new = self._draws, self._passage.new
        energies, method = before.energies, "directly"
        if not (self._new.keeps_system and self.has_old_system):
            calls -= CALLS_OF_AN_AUDIT
            if calls < len(before):
                groups = min(int(calls), self._families)
                before = thin(before, groups, int(calls) // groups, self._rng)
                method += f", on {len(before):,} of {len(self._draws):,} draws picked by weight"
            energies = self._energies(before)
        positions, log_ratios = before.positions, self._log_ratios(before, energies)
        if self._new.molecule.virtual_sites and not self._new.keeps_system:
            positions = new.proposal.sites(torch.tensor(positions)).numpy()
        log_weights = before.log_weights + log_ratios + self._new.log_mass_factors(positions)
        draws = Draws(positions, energies, log_weights, before.signs, before.families)
        return self._judged(draws, before, log_ratios if self.has_old_system else np.zeros(len(draws)), method)

    def _energies(self, draws: Draws) -> np.ndarray:
        """Under the new System, confirmed by its Context. Draws of weight zero get NaN."""
        rows, energies = np.flatnonzero(draws.log_weights > -np.inf), np.full(len(draws), np.nan)
        size = batch_size(self._passage.new) * allowed_threads()
        while True:
            scorer_before = self._scorer.describe()
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                energies[batch] = self._scorer.energies(torch.from_numpy(draws.positions[batch])).numpy()
                self._progress.update("scoring", (start + size) / len(rows))
            log_weights = draws.log_weights + self._log_ratios(draws, energies)
            if is_confirmed(self._scorer, scorer_before, draws.positions, energies, log_weights):
                return energies

    def _log_ratios(self, draws: Draws, energies: np.ndarray) -> np.ndarray:
        """ln(p_new / p_old), unnormalised, from the new `energies`. It is −∞ where either energy is not finite."""
        with np.errstate(invalid="ignore"):
            log_ratios = draws.energies / self._old_kt - energies / self._passage.new.kt
        return np.where(np.isfinite(log_ratios), log_ratios, -np.inf)

    def bridged(self, particles: int) -> Attempt:
        """At most `particles` new draws. Raises `NoBridgeError` if the targets or the budget rule a bridge out."""
        passage, (planning, crossing) = self._passage, self._seed.spawn(2)
        affordable = self._scorer.left / 10 / (_USUAL_STAGES * passage.calls_of_a_sweep)
        _, pilot = self._start(1, int(np.clip(min(affordable, particles / 8), *_PILOT_SIZES)))
        self._progress.update("planning a bridge", 0.0)
        route = bridge.plan(passage, pilot, [each.places for each in self._found], planning)
        if route is None:
            raise NoBridgeError(f"The targets are too far apart for a bridge of {bridge.MOST_STAGES} stages.")
        attempt = None
        for sweeps in self._sweeps:
            each = 1 + (len(route.stages) + bridge.WATCHED_STAGES) * sweeps * passage.calls_of_a_sweep
            count = min(particles, (self._scorer.left - CALLS_OF_AN_AUDIT) / each)
            if count < FEWEST_PARTICLES:
                if attempt:
                    return attempt
                raise NoBridgeError(
                    f"The bridge needs a max_energy_calls of about {round(3 * each * FEWEST_PARTICLES, -3):,}."
                )
            populations = min(_POPULATIONS, self._families, int(count) // _SMALLEST_POPULATION)
            size = int(count) // populations
            before, start = self._start(populations, size)
            result = self._crossed(start, size, route, sweeps, crossing)
            attempt = self._judged(
                result.draws, before, result.log_ratios, f"by an SMC bridge of {len(route.stages)} stages"
            )
            if result.lags:
                attempt = attempt._replace(problem="The bridge's particles were still moving to new basins at its end.")
            if attempt.problem is None:
                break
        assert attempt is not None
        return attempt

    def _crossed(
        self, start: Draws, size: int, route: bridge.Plan, sweeps: int, seed: np.random.SeedSequence
    ) -> bridge.Crossing:
        """`bridge.cross`, confirmed by the new System's Context."""
        report = partial(self._progress.update, "bridging")
        while True:
            scorer_before = self._scorer.describe()
            result = bridge.cross(self._passage, start, size, route, sweeps, seed, report)
            draws = result.draws
            if is_confirmed(self._scorer, scorer_before, draws.positions, draws.energies, draws.log_weights):
                return result

    def _start(self, populations: int, size: int) -> tuple[Draws, Draws]:
        """Independent populations of the old draws, and the same with the new masses."""
        before = thin(self._draws, populations, size, self._rng)
        return before, replace(before, log_weights=before.log_weights + self._new.log_mass_factors(before.positions))

    def _judged(self, draws: Draws, before: Draws, log_ratios: np.ndarray, method: str) -> Attempt:
        estimator = Estimator(draws)
        if estimator.problem is not None:
            problem = f"Reweighted {method}, the weights are too uneven for any estimate (ESS {estimator.ess:,.0f})."
            return Attempt(draws, before, method, estimator.ess, 0.0, problem)
        missed = sightings.missed_share(self._found, self._passage.new, draws, estimator, log_ratios)
        problem = (
            f"Independent walkers find {missed:.0%} or more of the new target in states that the draws, reweighted "
            f"{method}, all but miss."
        )
        return Attempt(draws, before, method, estimator.ess, missed, problem if missed > MAX_UNCOVERED else None)
