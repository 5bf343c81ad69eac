"""The health of a set of weights and of the model that made them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from openmmfalcon.inference.weights import MAX_NEGATIVE_SHARE

# Multiples of the mean weight. A model is not used if more than `MAX_UNCOVERED` of the target is above the last.
HEAVY_WEIGHTS = (10.0, 30.0, 100.0, 300.0, 1000.0)
MAX_UNCOVERED = 0.01

# A tail that only the very largest terms show is missed by a deep fit, so a fit to this many is made as well.
_SHALLOW_DEPTH = 10
# The mean of a Pareto law diverges at index 1, and a fit cannot tell 0.9 from that.
_LARGEST_EXTRAPOLATED_INDEX = 0.9
# In 19 samples of 20, a Pareto law's largest term is more than a third of the expected one.
_LARGEST_SHORTFALL = 3


@dataclass(frozen=True)
class Tail:
    """A Pareto law, P(size > x) ∝ x^(−1/index), fitted to the largest terms of a sum.

    Attributes:
        index: the variance is infinite above 0.5, and the mean above 1.
        index_error: its standard error.
        unseen: what terms too rare to have been drawn would add to the sum.
    """

    index: float
    index_error: float
    unseen: float


def fit_tail(terms: np.ndarray, least_depth: int = 0) -> Tail:
    """Hill's fit to the largest √n of the n positive terms, or to `least_depth` of them if a fifth of n allows.

    With sizes x₀ ≥ x₁ ≥ …, a fit of depth m has index k = mean of ln(xᵢ / xₘ) over i < m. It expects the largest term
    at xₘ·mᵏ, and k / (1 − k) times as much again from beyond it.

    The generalised Pareto fit of PSIS measures excesses over xₘ instead of ratios to it. It therefore reports a heavy
    tail for weights that are all but equal, where a few stand out by too little to matter.
    """
    # Left in, a state's many zeros would slow the partition tenfold.
    positive = terms.compress(terms > 0)
    depth = max(math.isqrt(len(positive)), min(len(positive) // 5, least_depth))
    if depth < 2:
        return Tail(math.nan, math.nan, 0.0)
    positive.partition(-depth - 1)
    sizes = np.sort(positive[-depth - 1 :])[::-1]
    deep, shallow = _hill(sizes), _hill(sizes[: _SHALLOW_DEPTH + 1])
    return replace(deep, unseen=max(deep.unseen, shallow.unseen))


def _hill(sizes: np.ndarray) -> Tail:
    depth = len(sizes) - 1
    logs = np.log(sizes)
    index = float(logs[:-1].mean() - logs[-1])
    # Shrinking keeps the noise of a fit to a handful of terms from passing for a heavy tail.
    k = min(index * depth / (depth + 2), _LARGEST_EXTRAPOLATED_INDEX)
    # A group of equally large terms gives a large index too, but the fit then expects a far larger term than any seen.
    largest = min(sizes[-1] * depth**k, _LARGEST_SHORTFALL * sizes[0])
    return Tail(index, index / math.sqrt(depth), float(largest * k / (1 - k)))


@dataclass(frozen=True)
class ModelDiagnostics:
    """What the sampler knows about the model behind a set of draws. None means not measured.

    Attributes:
        steps: jumps of the flow map for each draw.
        refined: whether SMC refined the draws.
        round_trip_error: how far the map and its reverse are from undoing each other.
        heavy_shares: the shares of independent walkers whose weights would exceed each of `HEAVY_WEIGHTS`.
        reweighted: how the draws were carried over from another target, in words; None if they were not.
    """

    steps: int
    refined: bool
    round_trip_error: float | None = None
    heavy_shares: list[float] | None = None
    reweighted: str | None = None

    @property
    def coverage(self) -> float | None:
        """The share of independent walkers that lie where the model proposes too rarely; 0 is best."""
        return None if self.heavy_shares is None else self.heavy_shares[-1]

    @classmethod
    def worst(cls, models: list["ModelDiagnostics"]) -> "ModelDiagnostics":
        """For draws that are pooled from several models."""
        shares = [model.heavy_shares for model in models if model.heavy_shares]
        errors = [model.round_trip_error for model in models if model.round_trip_error is not None]
        return cls(
            steps=min(model.steps for model in models),
            refined=any(model.refined for model in models),
            round_trip_error=max(errors, default=None),
            heavy_shares=np.max(shares, 0).tolist() if shares else None,
            reweighted="; ".join(dict.fromkeys(model.reweighted for model in models if model.reweighted)) or None,
        )

    def unseen_share(self, draws: int) -> float:
        """The share of the target that so many draws would visit less than three times, and so may miss outright."""
        pairs = zip(HEAVY_WEIGHTS, self.heavy_shares or [0.0] * len(HEAVY_WEIGHTS), strict=True)
        return max((share for weight, share in pairs if draws * share / weight < 3), default=0.0)


@dataclass(frozen=True)
class Diagnostics:
    """The health of an ensemble. Print it for a summary.

    Attributes:
        draws: the number of conformations.
        ess: the effective number of independent draws, with no weight clipped.
        largest_weight: the heaviest draw's share of Σ|w|.
        tail_index: the Pareto index of the largest weights; NaN if there are too few to fit.
        negative_share: the negative weights' share of Σ|w|.
        zero_share: the share of draws that have weight zero.
        steps, refined, round_trip_error, coverage, reweighted: as in `ModelDiagnostics`.
        problem: why every estimate from this ensemble is refused, or None.
    """

    draws: int
    ess: float
    largest_weight: float
    tail_index: float
    negative_share: float
    zero_share: float
    steps: int
    refined: bool
    round_trip_error: float | None
    coverage: float | None
    problem: str | None
    reweighted: str | None = None

    @property
    def ess_fraction(self) -> float:
        return self.ess / self.draws

    def __str__(self) -> str:
        negative = f"{self.negative_share:.2g}"
        if self.negative_share > MAX_NEGATIVE_SHARE:
            negative += f" (above {MAX_NEGATIVE_SHARE:g}: resample and seed are refused)"
        rows = {
            "draws": f"{self.draws:,} ({self.steps}-step map, {'refined by SMC' if self.refined else 'no SMC'})",
            **({"reweighted": self.reweighted} if self.reweighted else {}),
            "true ESS": f"{self.ess:,.0f} ({self.ess_fraction:.3g} of the draws)",
            "largest weight": f"{self.largest_weight:.2g} ({self.largest_weight * self.draws:,.1f} times the mean)",
            "Pareto tail index": "too few draws" if math.isnan(self.tail_index) else f"{self.tail_index:.2f}",
            "negative share": negative,
            "zero-weight share": f"{self.zero_share:.2g}",
            "round-trip error": "not measured" if self.round_trip_error is None else f"{self.round_trip_error:.2g}",
            "coverage": "not measured"
            if self.coverage is None
            else f"{self.coverage:.2%} of independent walkers lie where the model proposes too rarely",
            "verdict": self.problem or "The weights support estimates.",
        }
        return "\n".join(f"{name:<19}{text}" for name, text in rows.items())
