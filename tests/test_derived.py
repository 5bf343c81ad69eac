"""Functions of averages against exact answers. With `-s`, this prints the figures in the docs."""

import math

import numpy as np
import pytest
from exact import KT, assert_agrees
from openmm import unit
from synthetic_ensembles import folded, gaussian, noisy, populations, x_of

from openmmfalcon import FalconError, UnreliableEstimateError

KINDS = {
    "ESS 0.6": lambda rng: noisy(rng, 5000, 0.6),
    "folded map": lambda rng: folded(rng, 5000),
    "16 populations": lambda rng: populations(rng, 16, 300),
    "resampled to more": lambda rng: noisy(rng, 2000, 0.6).resample(5000),
}


@pytest.fixture(scope="module")
def ensemble():
    return noisy(np.random.default_rng(0), 20_000, 0.6)


@pytest.mark.parametrize("kind", KINDS)
def test_95_percent_intervals_cover(kind):
    """An NOE distance, a variance about a mean of 100, whose two averages all but cancel, and a conditional mean."""
    exact = np.array([0.3 * math.exp(-0.03), 1, math.sqrt(2 / math.pi)])
    rng, z = np.random.default_rng(0), []
    for _ in range(100):
        ensemble = KINDS[kind](rng)
        x = x_of(ensemble)
        values = (0.3 * np.exp(0.1 * x)) ** -6, x + 100, (x + 100) ** 2, x * (x > 0), x > 0
        found = ensemble.derive(lambda r6, m1, m2, part, p: [r6 ** (-1 / 6), m2 - m1**2, part / p], *values)
        z.append(abs(found.value - exact) / found.error)
    print(f"\n{kind}: covered {np.mean(np.array(z) <= 1.96):.1%}")
    assert 0.9 <= np.mean(np.array(z) <= 1.96) <= 0.99


def test_units_and_arrays_pass_through(ensemble):
    r = np.exp(0.1 * x_of(ensemble))[:, None] * [3.0, 4.0] * unit.angstrom
    found = ensemble.derive(lambda mean: mean ** (-1 / 6), r**-6)
    value, error = (each.value_in_unit(unit.nanometer) for each in (found.value, found.error))
    assert (abs(value - np.array([0.3, 0.4]) * math.exp(-0.03)) < 4 * error).all() and error.max() < 1e-3


def test_it_agrees_with_the_estimators_that_it_generalises(ensemble):
    x = x_of(ensemble)
    for found, expected in [
        (ensemble.derive(lambda mean: mean, x), ensemble.average(x)),
        (ensemble.derive(lambda p: p, x < 9), ensemble.average(x < 9)),
        (ensemble.derive(lambda p: p, x < 3.6), ensemble.average(x < 3.6)),
    ]:
        assert (found.value, found.error) == pytest.approx((expected.value, expected.error))
    found = ensemble.derive(lambda a, b: KT * math.log(a / b), x < 0, x > 1)
    expected = ensemble.free_energy_difference(x < 0, x > 1)
    assert (found.value, found.error) == pytest.approx((expected.value._value, expected.error._value), rel=0.02)


def test_masks_that_never_differ_keep_the_bound_on_what_was_not_visited(ensemble):
    mask = x_of(ensemble) > 0
    assert ensemble.derive(lambda a, b: a - b, mask, mask).error == pytest.approx(3 / 1.96 / ensemble.ess)


def test_a_vanishing_gradient_leaves_an_error(ensemble):
    x = x_of(ensemble)
    mean = ensemble.average(x)
    found = ensemble.derive(lambda m: (m - mean.value) ** 2, x)
    assert found.error == pytest.approx(math.sqrt(3) * mean.error**2, rel=0.4)
    assert_agrees(found, mean.value**2, 1e-3)


@pytest.mark.parametrize("function", [lambda m: 1 / m, math.log, np.sqrt, np.sign, abs])
def test_a_function_that_is_not_smooth_within_the_errors_is_refused(ensemble, function):
    mean = ensemble.average(x_of(ensemble))
    with pytest.raises(UnreliableEstimateError, match="within a few errors"):
        ensemble.derive(function, x_of(ensemble) - mean.value + 0.2 * mean.error)


def test_what_an_average_refuses_is_refused(ensemble):
    x = x_of(ensemble)
    with pytest.raises(UnreliableEstimateError, match=r"heavy tail|effective draws"):
        ensemble.derive(lambda mean: mean ** (-1 / 6), abs(x) ** -6)
    # Each of these is well measured, but their difference rests on a few draws.
    with pytest.raises(UnreliableEstimateError, match="derived quantity"):
        ensemble.derive(lambda a, b: a - b, x, np.minimum(x, 3.6))


def test_bad_arguments_are_refused():
    ensemble = gaussian(np.random.default_rng(0), 1000)
    x = x_of(ensemble)
    for arguments, message in [
        ((x, abs), "a function and then"),
        ((abs,), "a function and then"),
        ((abs, x[:5]), "one row for each draw"),
        ((lambda mean: None, x), "real number"),
        ((np.log, x - 5), "NaN or infinity at the averages"),
    ]:
        with pytest.raises(FalconError, match=message):
            ensemble.derive(*arguments)
