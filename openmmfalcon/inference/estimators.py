"""Estimates from signed weights, each with a standard error, or a refusal.

To first order the error of every estimate here is a sum Σ wᵢ·dᵢ, where w are the normalised weights and d is each
draw's deviation: f − ⟨f⟩ for an average. Its variance is the sum of squares over independent families.

That variance is itself estimated, and comes out too small just when the draws that matter are missing. So the terms
that pull the estimate up and those that pull it down are each judged on their own; for a mask, these are the state
and the rest. Each side needs enough effective draws and a tail that hides little. What it may hide widens the error.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.inference.diagnostics import MAX_UNCOVERED, fit_tail
from openmmfalcon.inference.support import (
    FEWEST_DRAWS,
    FEWEST_FAMILIES,
    REMEDY,
    SIDE,
    STATE,
    WHOLE,
    Z95,
    Standard,
    Support,
    judge,
    widened,
)
from openmmfalcon.inference.weights import Draws, effective_count, scaled_weights

# What single precision in the model and the kernels may add to ln Z. It shows only where the model is all but exact.
_ROUNDING = 2e-4
_PROBE_DISTANCES = 8


class Estimator:
    """Self-normalised estimates from one set of draws, in plain numbers and kT. Each takes time linear in n."""

    def __init__(self, draws: Draws, unseen_share: float = 0.0) -> None:
        """`unseen_share` is how much of the target, by outside evidence, these draws are too few to have visited."""
        self._unseen_share = unseen_share
        self._draws = draws
        self._families = None if draws.families is None else draws.family_indices()
        self._family_count = len(draws) if self._families is None else int(self._families.max()) + 1
        self._weights = scaled_weights(draws.log_weights, draws.signs)
        self._scaled_total = float(self._weights.sum())
        if self._scaled_total > 0:
            self._weights /= self._scaled_total

    @property
    def weights(self) -> np.ndarray:
        """(n,) signed weights that sum to 1."""
        if self._scaled_total <= 0:
            raise UnreliableEstimateError(f"The weights are all zero, or their sum is not positive. {REMEDY}")
        return self._weights

    @property
    def log_z(self) -> float:
        """ln of the mean weight, unchecked."""
        return float(self._draws.log_weights.max()) + math.log(self._scaled_total / len(self.weights))

    @property
    def problem(self) -> str | None:
        """Why the weights support no estimate at all, or None."""
        # What is missing must be small beside the statistical error of a population, which is up to 0.5 / √ESS.
        limit = max(MAX_UNCOVERED, 0.5 / math.sqrt(max(self._overall.families, 1)))
        if self._overall.problem is None and self._unseen_share > limit:
            return (
                f"Independent walkers find about {self._unseen_share:.0%} of the distribution in states that so few "
                f"draws are unlikely to visit. {REMEDY}"
            )
        return self._overall.problem

    @property
    def tail_index(self) -> float:
        return fit_tail(self._by_family(self._weights), WHOLE.depth).index

    @cached_property
    def ess(self) -> float:
        """The effective number of independent draws.

        For independent draws this is Kish's count. With families, Kish's count over rows is right only if relatives
        have forgotten each other, and that over families only if they are copies. So the first is divided by the
        largest variance inflation that the energy or a few interatomic distances show, and the second is the floor.
        """
        rows = effective_count(self._weights)
        if self._families is None or rows == 0:
            return rows
        floor = min(rows, self._overall.families)
        if floor < FEWEST_FAMILIES:
            return floor
        inflations = []
        for probe in self._probes():
            values = self._carried(probe)
            terms = self._weights * (values - self._weights @ values)
            if values.min() < values.max():
                inflations.append(self._variance(terms) / (terms @ terms))
        return max(floor, rows / max(1.0, *inflations)) if inflations else floor

    def average(self, values: np.ndarray, name: str = "the values") -> tuple[float, float]:
        """Σ wᵢ·fᵢ and its error, for (n,) numbers or booleans."""
        self.require_sound_weights()
        if values.dtype == bool:
            return self._population(values, name)
        values = self.finite_values(values, name)
        lowest, highest = float(values.min()), float(values.max())
        if lowest == highest:
            # This may be a mask in disguise, so it gets a mask's bound.
            return lowest, (abs(lowest) or 1.0) * self.unvisited_error
        mean = float(self._weights @ values)
        values -= mean
        return mean, self.error_of(values, f"the average of {name}")

    def free_energy_difference(self, a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
        """−ln(p_b / p_a) and its error, for (n,) boolean masks that may overlap."""
        self.require_sound_weights()
        states = [self._support(self._weights * a, "State a"), self._support(self._weights * b, "State b")]
        for state in states:
            state.require()
        p_a, p_b = (state.total for state in states)
        terms = self._weights * (b / p_b - a / p_a)
        sides = [state.acting_by(1 / state.total) for state in states]
        # Masks that differ in next to no draws leave no variance to see.
        return math.log(p_a / p_b), math.hypot(self._error(terms, sides), self.unvisited_error / max(p_a, p_b))

    def free_energy(self) -> tuple[float, float]:
        """−ln Z and its error."""
        self.require_sound_weights()
        return -self.log_z, math.hypot(self._error(self._weights - 1 / len(self._weights), [self._overall]), _ROUNDING)

    def free_energy_change(self, log_weights: np.ndarray, signs: np.ndarray) -> tuple[float, float]:
        """−ln(Z / Z₀) and its error, where the same draws estimate Z₀ with these (n,) weights."""
        self.require_sound_weights()
        before = Estimator(replace(self._draws, log_weights=log_weights, signs=signs))
        terms = self._weights - before.weights
        # A tail that both sets of weights have cancels, so only those of their difference count.
        sides = [replace(self._overall, unseen=fit_tail(sign * self._by_family(terms)).unseen) for sign in (1, -1)]
        error = self._error(terms, sides)
        return before.log_z - self.log_z, math.hypot(error, _ROUNDING)

    def partition(
        self, labels: np.ndarray, count: int, reference: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The populations p of `count` disjoint states, and the errors of ln p, in time linear in n + count.

        `labels` (n,) holds each draw's state, or `count` for none. A state is judged as a mask would be, and where a
        mask would be refused its error is NaN. With a `reference` mask the errors are those of ln(p / p_reference).
        """
        self.require_sound_weights()
        base_terms = self._weights if reference is None else self._weights * reference
        base = self._overall if reference is None else self._support(base_terms, "The reference state")
        base.require()
        base_shares = self._by_family(base_terms) / base.total
        base_squares = base_shares @ base_shares
        populations, errors = np.bincount(labels, self._weights, count + 1)[:count], np.full(count, np.nan)
        for label, rows in _groups(labels, count, FEWEST_DRAWS):
            p, terms = populations[label], self._weights[rows]
            if reference is None and p > 0.5:
                # Otherwise the whole ensemble stands in for the rest, which would take a pass over it to judge.
                with suppress(UnreliableEstimateError):
                    errors[label] = self._population(labels == label, "")[1] / p
                continue
            families, sums = rows, terms
            if self._families is not None:
                families, members = np.unique(self._families[rows], return_inverse=True)
                sums = np.bincount(members, terms)
            state = judge(terms, sums, self._family_count, "A state", STATE)
            if state.problem is None:
                # Σ (sums / p − base_shares)², without visiting the families that the state has no draw of.
                variance = max(base_squares + (sums / p) @ (sums / p - 2 * base_shares[families]), 0.0)
                slope = (1 - p) / p if reference is None else 1 / p
                errors[label] = widened(variance, [state.acting_by(slope), base.acting_by(1 / base.total)])
        return populations, errors

    def deviations(self, values: np.ndarray) -> np.ndarray | None:
        """(n,) f − ⟨f⟩, or None if f so seldom varies that the error of its average is a bound and not a variance."""
        if values.dtype == bool and self._is_negligible(self._support(self._weights * ~values, "The rest")):
            return None
        values = self._carried(values)
        return values - self._weights @ values if values.min() < values.max() else None

    def covariance(self, deviations: list[np.ndarray]) -> np.ndarray:
        """(K, K), between the averages that have these K deviations."""
        sums = np.empty((len(deviations), self._family_count))
        for row, each in zip(sums, deviations, strict=True):
            row[:] = self._by_family(self._weights * each)
        return sums @ sums.T

    def error_of(self, deviations: np.ndarray, subject: str) -> float:
        """The error of an estimate that has these (n,) deviations."""
        sides = [self._side(deviations, 1, f"The upper side of {subject}")]
        sides.append(self._side(deviations, -1, f"The lower side of {subject}"))
        return self._error(self._weights * deviations, sides)

    def require_sound_weights(self) -> None:
        replace(self._overall, problem=self.problem).require()

    def finite_values(self, values: np.ndarray, name: str) -> np.ndarray:
        """A float64 copy that is finite even at weightless draws, or a refusal."""
        values = self._carried(values)
        if not np.isfinite(values).all():
            raise FalconError(f"There is NaN or infinity in {name} at draws whose weight is not zero.")
        return values

    def _population(self, mask: np.ndarray, name: str) -> tuple[float, float]:
        inside = self._support(self._weights * mask, f"The state where {name} are true")
        outside = self._support(self._weights * ~mask, f"The state where {name} are false")
        inside.require()
        p = inside.total / (inside.total + outside.total)
        terms = self._weights * (mask - p)
        if self._is_negligible(outside):
            # "Nearly always" is an answer even though the few exceptions cannot be measured.
            return p, math.sqrt(self._variance(terms)) + self.unvisited_error
        outside.require()
        return p, self._error(terms, [inside.acting_by(1 - p), outside.acting_by(p)])

    def _is_negligible(self, state: Support) -> bool:
        return state.problem is not None and abs(state.total) * self.ess < FEWEST_DRAWS

    @property
    def unvisited_error(self) -> float:
        """A region that no draw visits holds less than 3 / ESS, with 95% confidence."""
        return 3 / self.ess / Z95

    @cached_property
    def _overall(self) -> Support:
        return self._support(self._weights, "The ensemble", WHOLE)

    def _side(self, deviations: np.ndarray, direction: int, subject: str) -> Support:
        side = self._support(self._weights * np.maximum(direction * deviations, 0), subject, SIDE)
        side.require()
        return side

    def _support(self, terms: np.ndarray, subject: str, standard: Standard = STATE) -> Support:
        return judge(terms, self._by_family(terms), self._family_count, subject, standard)

    def _error(self, terms: np.ndarray, sides: list[Support]) -> float:
        return widened(self._variance(terms), sides)

    def _variance(self, terms: np.ndarray) -> float:
        sums = self._by_family(terms)
        return float(sums @ sums)

    def _by_family(self, terms: np.ndarray) -> np.ndarray:
        return terms if self._families is None else np.bincount(self._families, terms)

    def _carried(self, values: np.ndarray) -> np.ndarray:
        """float64 values, with those of weightless draws replaced by one that counts, so that NaN there is harmless."""
        values = values.astype(np.float64)
        values[self._weightless] = values[self._heaviest]
        return values

    @cached_property
    def _weightless(self) -> np.ndarray:
        return np.flatnonzero(self._weights == 0)

    @cached_property
    def _heaviest(self) -> int:
        return int(self._weights.argmax())

    def _probes(self) -> Iterator[np.ndarray]:
        yield self._draws.energies
        positions = self._draws.positions
        half = positions.shape[1] // 2
        for atom in np.linspace(0, half - 1, min(half, _PROBE_DISTANCES), dtype=int):
            with np.errstate(invalid="ignore", over="ignore"):
                distances = np.linalg.norm(positions[:, atom] - positions[:, atom + half], axis=1)
            yield distances


def _groups(labels: np.ndarray, count: int, fewest: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each label below `count` that at least `fewest` rows have, with those rows."""
    sizes = np.bincount(labels, minlength=count)[:count]
    ends = np.cumsum(sizes)
    # NumPy sorts short integers by radix, in linear time.
    order = np.argsort(labels.astype(np.min_scalar_type(count)), kind="stable")
    for label in np.flatnonzero(sizes >= fewest).tolist():
        yield label, order[ends[label] - sizes[label] : ends[label]]
