"""Surfaces against exact answers. With `-s`, this prints the figures in the docs."""

import math

import numpy as np
import pytest
from exact import KT
from hypothesis import given, settings
from hypothesis import strategies as st
from openmm import unit
from scipy.special import ndtr
from scipy.stats import vonmises
from synthetic_ensembles import ensemble_of, folded, gaussian, noisy, pareto, populations, x_of

from openmmfalcon import FalconError, UnreliableEstimateError
from openmmfalcon.analysis.binning import Axis

EDGES = np.linspace(-4, 4, 25)
KINDS = {
    "ESS 0.6": lambda rng: noisy(rng, 5000, 0.6),
    "ESS 0.05": lambda rng: noisy(rng, 50_000, 0.05),
    "shifted proposal": lambda rng: gaussian(rng, 10_000, mean=1.0),
    "folded map": lambda rng: folded(rng, 10_000),
    "16 populations": lambda rng: populations(rng, 16, 500),
    "resampled to more": lambda rng: noisy(rng, 2000, 0.6).resample(10_000),
    "resampled populations": lambda rng: populations(rng, 32, 200).resample(3000),
}


def z_scores(surface, exact_populations):
    return np.log(surface.population / exact_populations) * KT / surface.error._value


@pytest.mark.parametrize("kind", KINDS)
def test_95_percent_intervals_cover_the_exact_bins(kind):
    rng = np.random.default_rng(0)
    ensembles = (KINDS[kind](rng) for _ in range(100))
    z = np.array([z_scores(e.free_energy_surface(x_of(e), bins=EDGES), np.diff(ndtr(EDGES))) for e in ensembles])
    answered = abs(z[~np.isnan(z)])
    print(f"\n{kind}: blank {np.isnan(z).mean():.1%}, covered {(answered <= 1.96).mean():.1%}, ", end="")
    print(f"beyond 4 errors {(answered > 4).mean():.2%}")
    assert np.isnan(z[:, 9:15]).mean() < 0.1
    assert 0.91 <= (answered <= 1.96).mean() <= 0.985
    assert (answered > 4).mean() <= 0.005


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from(list(KINDS)), st.integers(0, 1000), st.lists(st.integers(-16, 16), min_size=2, unique=True))
def test_each_bin_is_judged_as_its_mask_would_be(kind, seed, quarters):
    ensemble, edges = KINDS[kind](np.random.default_rng(seed)), np.array(sorted({-20, 20, *quarters})) / 4
    x = x_of(ensemble)
    surface = ensemble.free_energy_surface(x, bins=edges)
    for n in range(len(edges) - 1):
        try:
            expected = ensemble.average((x >= edges[n]) & (x < edges[n + 1]))
        except UnreliableEstimateError:
            assert np.isnan([surface.value._value[n], surface.error._value[n], surface.population[n]]).all()
        else:
            assert surface.population[n] == pytest.approx(expected.value)
            assert surface.error._value[n] / KT == pytest.approx(expected.error / expected.value, rel=0.1)


def test_a_harmonic_well_comes_out_in_its_units_with_uneven_bins():
    ensemble = gaussian(np.random.default_rng(0), 100_000, width=1.5)
    edges = np.array([-3, -2, -0.5, 0, 0.25, 1, 3])
    surface = ensemble.free_energy_surface(x_of(ensemble) * unit.angstrom, bins=edges / 10 * unit.nanometer)
    exact = -KT * np.log(np.diff(ndtr(edges)) / np.diff(edges))
    value, error = (each.value_in_unit(unit.kilojoule_per_mole) for each in (surface.value, surface.error))
    assert surface.edges[0].value_in_unit(unit.angstrom) == pytest.approx(edges)
    assert surface.centres[0][0].value_in_unit(unit.angstrom) == pytest.approx(-2.5)
    assert value.min() == 0 and error.max() < 0.04
    assert (abs(value - exact + exact.min()) < 4 * np.hypot(error, error[value.argmin()])).all()


def test_two_variables_one_of_them_periodic():
    rng = np.random.default_rng(0)
    x, angle = rng.normal(size=200_000), rng.uniform(0, math.tau, 200_000)
    ensemble = ensemble_of(x, np.cos(angle - 3))
    surface = ensemble.free_energy_surface(
        x, angle, bins=(5, 8), range=[(-2, 3), (-math.pi, math.pi)], periodic=(False, True)
    )
    exact = np.outer(np.diff(ndtr(np.linspace(-2, 3, 6))), np.diff(vonmises(1, 3).cdf(np.linspace(-1, 1, 9) * math.pi)))
    assert abs(z_scores(surface, exact)).max() < 4
    assert surface.error._value.max() < 0.15
    assert "5 × 8 bins" in repr(surface)


def test_angles_give_one_surface_however_they_are_written():
    rng = np.random.default_rng(0)
    angle = rng.vonmises(3, 1, 5000)
    ensemble = ensemble_of(angle, np.zeros(5000))
    expected = ensemble.free_energy_surface(angle, periodic=True)
    assert expected.edges[0][[0, -1]] == pytest.approx([-math.pi, math.pi])
    for values, period in [
        (angle[:, None], True),
        (np.degrees(angle) * unit.degree, True),
        (np.degrees(angle), 360),
        (angle + math.tau * rng.integers(-3, 3, 5000), math.tau),
    ]:
        np.testing.assert_allclose(
            ensemble.free_energy_surface(values, periodic=period).population, expected.population
        )
    # A narrower range is a window that may cross the seam, and not a shorter period.
    window = ensemble.free_energy_surface(angle, range=(2, 4), bins=1, periodic=True)
    assert window.population[0] == pytest.approx(((angle > 2) | (angle < 4 - math.tau)).mean())


def test_the_default_range_ignores_clashes_and_weightless_draws():
    x, log_weights = np.random.default_rng(0).normal(size=20_000), np.zeros(20_000)
    x[:100], log_weights[:100] = 1e12, -60
    x[100:200], log_weights[100:200] = np.nan, -np.inf
    surface = ensemble_of(x, log_weights).free_energy_surface(x)
    assert surface.edges[0][[0, -1]] == pytest.approx([-3.5, 3.5], abs=0.5)
    assert np.nansum(surface.population) > 0.99


def test_the_default_range_reaches_a_rare_region_that_light_draws_support():
    ensemble = gaussian(np.random.default_rng(0), 20_000, mean=1.5)
    surface = ensemble.free_energy_surface(x_of(ensemble))
    assert surface.centres[0][surface.supported].max() > 4


def test_whole_numbers_get_a_bin_each():
    counts = np.random.default_rng(0).binomial(3, 0.5, 20_000)
    surface = ensemble_of(counts * 1.0, np.zeros(20_000)).free_energy_surface(counts)
    assert surface.centres[0].tolist() == [0, 1, 2, 3]
    assert abs(z_scores(surface, np.array([1, 3, 3, 1]) / 8)).max() < 4


def test_copies_of_a_few_draws_support_no_bin():
    parent = gaussian(np.random.default_rng(0), 400)
    copies = parent.resample(100_000)
    supported = [e.free_energy_surface(x_of(e), bins=EDGES).supported for e in (parent, copies)]
    assert 0 < supported[1].sum() <= supported[0].sum() < 14


def test_unsound_weights_are_refused():
    ensemble = pareto(np.random.default_rng(0), 20_000, 0.95)
    with pytest.raises(UnreliableEstimateError, match="The ensemble"):
        ensemble.free_energy_surface(x_of(ensemble))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"x": x[:-1]}, "one real number for each draw"),
        (lambda x: {"x": np.where(x > 2, np.nan, x)}, "NaN"),
        (lambda x: {"x": 0 * x + 0.5}, "no range"),
        (lambda x: {"x": 90 * x, "periodic": True}, "periodic=360"),
        (lambda x: {"x": x * unit.nanometer, "periodic": True}, "not an angle"),
        (lambda x: {"x": x, "periodic": -1}, "positive period"),
        (lambda x: {"x": x, "periodic": True, "range": (-180, 180)}, "more than its period"),
        (lambda x: {"x": x * unit.degree, "range": (-1, 1)}, "as a Quantity"),
        (lambda x: {"x": x * unit.nanometer, "range": (0, 1) * unit.kelvin}, "is in kelvin"),
        (lambda x: {"x": x, "range": (0 * unit.nanometer, 1)}, "numbers or a Quantity"),
        (lambda x: {"x": x, "range": [(0, 1), None]}, "numbers or a Quantity"),
        (lambda x: {"x": x, "range": (1, -1)}, "ascending"),
        (lambda x: {"x": x, "range": (50, 60)}, "0 draws lie within the range"),
        (lambda x: {"x": x, "bins": 0}, "whole number"),
        (lambda x: {"x": x, "bins": [0, 1, 2], "range": (0, 2)}, "not both"),
        (lambda x: {"x": x, "y": x, "bins": 100_000}, "limit"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    ensemble = gaussian(np.random.default_rng(0), 1000)
    with pytest.raises(FalconError, match=message):
        ensemble.free_energy_surface(**arguments(x_of(ensemble)))


@pytest.mark.parametrize("edges", [np.linspace(-3.1, 2.9, 61), np.geomspace(0.01, 3, 20), np.array([0.0, 1.0])])
def test_values_on_and_beside_the_edges_are_binned_as_by_numpy(edges):
    near = [np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf)]
    values = np.concatenate([*near, [-1e300, 1e300], np.random.default_rng(0).normal(size=200)])
    counts = np.array([np.histogram(value, edges)[0] for value in values])
    expected = np.where(counts.any(1), counts.argmax(1), -1)
    np.testing.assert_array_equal(Axis(edges, None, None).locate(values), expected)
