import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openmmfalcon.errors import UnreliableEstimateError
from openmmfalcon.inference.diagnostics import fit_tail
from openmmfalcon.inference.weights import Draws, ess_fraction, negative_share, systematic_resample


def draws_with(log_weights, families=None):
    n = len(log_weights)
    return Draws(np.zeros((n, 1, 3), np.float32), np.zeros(n), log_weights, np.ones(n, np.int8), families)


@pytest.mark.parametrize("offset", [0.0, 1e8, -1e8])
def test_ess_and_negative_share_by_hand(offset):
    log_weights = np.array([np.log(4), np.log(2), 0.0, -np.inf]) + offset
    signs = np.array([1, 1, -1, -1])
    assert ess_fraction(log_weights) == pytest.approx(7**2 / 21 / 4)
    assert ess_fraction(log_weights, signs) == pytest.approx(5**2 / 21 / 4)
    assert negative_share(log_weights, signs) == pytest.approx(1 / 7)


def test_weights_without_a_positive_sum_are_worth_nothing():
    nothing, signs = np.full(3, -np.inf), np.ones(3)
    assert ess_fraction(nothing) == negative_share(nothing, signs) == ess_fraction(np.zeros(3), -signs) == 0
    with pytest.raises(UnreliableEstimateError, match="positive weight"):
        systematic_resample(np.array([0.0, -1.0]), 5, np.random.default_rng(0))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-3, 50), min_size=1).filter(lambda w: max(w) > 0), st.integers(1, 300), st.integers(0, 999))
def test_systematic_counts_are_within_one_of_their_expectation(weights, n, seed):
    positive = np.maximum(weights, 0)
    counts = np.bincount(systematic_resample(np.array(weights), n, np.random.default_rng(seed)), minlength=len(weights))
    assert counts.sum() == n
    assert np.abs(counts - n * positive / positive.sum()).max() < 1


@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1, 0)])
def test_zero_weights_at_the_ends_are_never_drawn(uniform):
    class Extreme:
        def random(self):
            return uniform

    assert set(systematic_resample(np.array([0, 0.1, 0.2, 0]), 1000, Extreme())) == {1, 2}


@pytest.mark.parametrize("labels", [[7, -2, 7, 3], [2**60, -(2**60), 2**60, 0]])
def test_any_labels_are_numbered_without_gaps(labels):
    assert draws_with(np.zeros(4), np.array(labels)).family_indices().tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_unscored_weight_is_not_let_through(bad):
    with pytest.raises(ValueError, match="log-weight"):
        draws_with(np.array([0.0, bad]))


@pytest.mark.parametrize("index", [0.2, 0.5, 0.9])
def test_the_tail_index_of_a_pareto_law(index):
    tail = fit_tail(1 + np.random.default_rng(0).pareto(1 / index, 1_000_000))
    assert abs(tail.index - index) < 4 * tail.index_error < 0.15 * index
