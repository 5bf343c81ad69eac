import numpy as np
import pytest
from exact import assert_agrees
from scipy.stats import norm
from synthetic_ensembles import ensemble_of, noisy, pareto, populations, x_of

from openmmfalcon import Estimate, FalconError, UnreliableEstimateError
from openmmfalcon.precision import sample_until


def upper_share(ensemble):
    return ensemble.average(x_of(ensemble) > 1)


def test_a_heavy_tail_that_outlasts_the_plain_draws_is_left_to_smc():
    rng = np.random.default_rng(0)
    plain, refined = (lambda n: pareto(rng, n, 1 - 1e-3)), (lambda n: populations(rng, n // 100, 100))
    ensemble = sample_until(plain, upper_share, 0.01, 1_000_000, refined)
    assert ensemble.diagnostics.refined
    assert_agrees(upper_share(ensemble), norm.sf(1), 0.01)
    with pytest.raises(UnreliableEstimateError, match="still refused"):
        sample_until(plain, upper_share, 0.01, 1_000_000)


def test_a_state_that_is_merely_rare_is_not():
    rng = np.random.default_rng(0)

    def rare(ensemble):
        return ensemble.average(x_of(ensemble) > 4)

    ensemble = sample_until(lambda n: noisy(rng, n, 0.9), rare, 1e-5, 5_000_000, lambda n: pytest.fail("SMC was used"))
    assert_agrees(rare(ensemble), norm.sf(4), 1e-5)


def test_an_estimate_without_an_error_bar_or_of_another_shape_is_refused():
    def sample(n):
        return ensemble_of(np.zeros(n), np.zeros(n))

    with pytest.raises(UnreliableEstimateError, match="no error bar"):
        sample_until(sample, lambda _: Estimate(1.0, np.nan), 0.1, 1000)
    with pytest.raises(FalconError, match=r"shape \(3,\), and the estimate \(2,\)"):
        sample_until(sample, lambda _: Estimate(np.ones(2), np.ones(2)), [0.1] * 3, 1000)
