"""Error bars against exact answers, over repeated draws. With `-s`, this prints the figures in the docs."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from synthetic_ensembles import KT, folded, gaussian, good_with_outliers, noisy, pareto, populations, x_of

from openmmfalcon.ensemble import Ensemble
from openmmfalcon.errors import UnreliableEstimateError

REPEATS = 200


def z_scores(ensemble, rare):
    """Errors of F, ⟨x⟩, a 30% population and a rare state's ΔF, in error bars; NaN for a refusal."""
    x = x_of(ensemble)
    common, state = x > NormalDist().inv_cdf(0.7), x > NormalDist().inv_cdf(1 - rare)
    questions = [
        (ensemble.free_energy, 0 * KT),
        (lambda: ensemble.average(x), 0.0),
        (lambda: ensemble.average(common), 0.3),
        (lambda: ensemble.free_energy_difference(~state, state), math.log(1 / rare - 1) * KT),
    ]
    for ask, truth in questions:
        try:
            estimate = ask()
        except UnreliableEstimateError:
            yield math.nan
        else:
            yield abs((estimate.value - truth) / estimate.error)


def repeat(name, make, rare):
    rng = np.random.default_rng(0)
    z = np.array([list(z_scores(make(rng), rare)) for _ in range(REPEATS)])
    outcomes = {"refused": np.isnan(z), "covered": z <= 1.96, "missed": z > 1.96, "beyond 4 errors": z > 4}
    print(f"\n{name}")
    for outcome, cases in outcomes.items():
        print(f"  {outcome}: {cases.mean():.1%}; by question:", *(f"{share:.1%}" for share in cases.mean(axis=0)))
    return z


SOUND = {
    "ESS 0.9 with outliers": (lambda rng: good_with_outliers(rng, 100_000), 0.002),
    "ESS 0.6, 1,000 draws": (lambda rng: noisy(rng, 1000, 0.6), 0.1),
    "ESS 0.05": (lambda rng: noisy(rng, 100_000, 0.05), 0.05),
    "shifted proposal": (lambda rng: gaussian(rng, 10_000, mean=1.0), 0.002),
    "folded map": (lambda rng: folded(rng, 10_000), 0.02),
    "16 populations": (lambda rng: populations(rng, 16, 500), 0.05),
    "64 populations": (lambda rng: populations(rng, 64, 100), 0.02),
    "resampled to fewer": (lambda rng: noisy(rng, 10_000, 0.3).resample(1000), 0.05),
    "resampled to more": (lambda rng: noisy(rng, 1000, 0.6).resample(10_000), 0.1),
    "resampled populations": (lambda rng: populations(rng, 32, 200).resample(2000), 0.05),
    "populations merged with draws": (
        lambda rng: Ensemble.merge([populations(rng, 16, 300), noisy(rng, 3000, 0.5)]),
        0.05,
    ),
}

HEAVY = {
    "narrow proposal, index 0.65": (lambda rng: gaussian(rng, 20_000, width=0.35**0.5), 0.02),
    "narrow proposal, index 0.8": (lambda rng: gaussian(rng, 20_000, width=0.2**0.5), 0.02),
    "narrow proposal, index 0.95": (lambda rng: gaussian(rng, 20_000, width=0.05**0.5), 0.02),
    "Pareto weights, index 0.8": (lambda rng: pareto(rng, 20_000, 0.8), 0.02),
    "ESS 0.002": (lambda rng: noisy(rng, 20_000, 0.002), 0.02),
    "distant proposal": (lambda rng: gaussian(rng, 20_000, mean=-3.0), 0.02),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_weights_are_answered_and_95_percent_intervals_cover(name):
    z = repeat(name, *SOUND[name])
    assert np.isnan(z).mean(axis=0).max() <= 0.05
    assert 0.88 <= (z[~np.isnan(z)] <= 1.96).mean() <= 0.99
    assert (z > 1.96).mean(axis=0).max() <= 0.12


@pytest.mark.parametrize("name", HEAVY)
def test_heavy_tails_are_refused_or_covered(name):
    z = repeat(name, *HEAVY[name])
    assert (z > 1.96).mean() <= 0.12
    assert (z > 4).mean() <= 0.02


def test_a_heavy_tail_within_a_rare_state_is_refused_or_covered_for_that_state():
    """The other three questions cannot see this tail: overall it looks just like a good model's few outliers."""
    threshold = NormalDist().inv_cdf(0.98)
    z = repeat("Pareto index 0.9 in a 2% state", lambda rng: pareto(rng, 20_000, 0.9, above=threshold), 0.02)
    assert (z[:, -1] > 1.96).mean() <= 0.12
