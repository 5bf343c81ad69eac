import numpy as np
import pytest
from exact import assert_agrees
from scipy.stats import norm
from synthetic_ensembles import noisy, pareto, populations, x_of

from openmmfalcon import UnreliableEstimateError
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
