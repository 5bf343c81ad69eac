import math
import pickle
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from openmm import unit
from synthetic_ensembles import KT, ensemble_of, folded, gaussian, noisy, pareto, populations, x_of

from openmmfalcon import Ensemble, Estimate
from openmmfalcon.errors import FalconError, UnreliableEstimateError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_agrees(estimate, truth, largest_error):
    assert abs(estimate.value - truth) < 4 * estimate.error
    assert estimate.error < largest_error


def test_a_wrong_proposal_is_reweighted_to_exact_answers(rng):
    ensemble = gaussian(rng, 100_000, mean=0.7, width=1.3)
    x = x_of(ensemble)
    p = math.erfc(1 / math.sqrt(2)) / 2
    assert ensemble.weights.sum() == pytest.approx(1)
    assert_agrees(ensemble.average(x**2), 1, 0.01)
    assert_agrees(ensemble.average(x > 1), p, 0.002)
    assert_agrees(ensemble.free_energy_difference(x < 1, x > 1), math.log(1 / p - 1) * KT, 0.02 * KT)
    assert_agrees(ensemble.free_energy_difference(x > 0, x > 1), math.log(0.5 / p) * KT, 0.02 * KT)
    assert_agrees(ensemble.free_energy(), 0 * KT, 0.005 * KT)
    assert ensemble.free_energy().value.unit == unit.kilojoule_per_mole


@pytest.mark.parametrize("log_z", [-1e8, 3.0, 1e8])
def test_equal_weights_give_textbook_results(rng, log_z):
    x = rng.normal(size=10_000)
    ensemble = ensemble_of(x, np.full(len(x), log_z))
    assert ensemble.ess == pytest.approx(len(x))
    assert ensemble.free_energy().value / KT == pytest.approx(-log_z)
    assert ensemble.average(x).value == pytest.approx(x.mean())
    assert ensemble.average(x).error == pytest.approx(x.std(ddof=1) / 100, rel=0.01)


def test_signs_give_the_right_answer_where_sizes_alone_do_not(rng):
    ensemble = folded(rng, 50_000)
    assert ensemble.weights.min() < 0
    assert_agrees(ensemble.free_energy(), 0 * KT, 0.01 * KT)
    assert_agrees(ensemble.average(x_of(ensemble) ** 2), 1, 0.02)
    unsigned = ensemble_of(x_of(ensemble), ensemble.log_weights).free_energy()
    assert abs(unsigned.value) > 10 * unsigned.error


@pytest.mark.parametrize(("share", "allowed"), [(0.9e-4, True), (1.1e-4, False)])
def test_negative_weight_blocks_resampling_and_seeding(rng, share, allowed):
    log_weights = np.append(np.zeros(1000), math.log(1000 * share))
    ensemble = ensemble_of(rng.normal(size=1001), log_weights, np.append(np.ones(1000), -1))
    if allowed:
        assert x_of(ensemble)[-1] not in x_of(ensemble.resample(100_000))
        return
    for call in (lambda: ensemble.resample(5), lambda: ensemble.seed(None)):
        with pytest.raises(UnreliableEstimateError, match="more steps"):
            call()
    assert "refused" in str(ensemble.diagnostics)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("families", [None, np.arange(4000) // 100])
def test_zero_weights_count_in_n_and_their_values_are_ignored(rng, families):
    x = rng.normal(size=4000)
    x[::2] = np.tile([np.nan, np.inf], 1000)
    ensemble = ensemble_of(x, np.where(np.isfinite(x), 0, -np.inf), families=families)
    assert ensemble.average(x).value == pytest.approx(x[1::2].mean())
    assert ensemble.free_energy().value / KT == pytest.approx(math.log(2))
    assert 0.3 < ensemble.ess_fraction <= 0.5 + 1e-12
    assert ensemble.diagnostics.zero_share == 0.5
    assert np.isfinite(x_of(ensemble.resample(5000))).all()
    with pytest.raises(FalconError, match="NaN"):
        ensemble.average(np.roll(x, 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("log_weights", [[-np.inf] * 50, [0.0], [0.0] * 10, [30.0] + [0.0] * 999])
def test_hopeless_ensembles_print_but_estimate_nothing(rng, log_weights):
    ensemble = ensemble_of(rng.normal(size=len(log_weights)), np.array(log_weights))
    x = x_of(ensemble)
    assert "ESS" in repr(ensemble)
    assert "Draw more samples" in str(ensemble.diagnostics)
    for call in (
        ensemble.free_energy,
        lambda: ensemble.average(x),
        lambda: ensemble.free_energy_difference(x < 0, x > 0),
    ):
        with pytest.raises(UnreliableEstimateError, match="The ensemble"):
            call()


@pytest.mark.parametrize("hits", [0, 1, 8])
def test_a_barely_visited_state_is_refused_even_after_copying(rng, hits):
    parent = noisy(rng, 2000, 0.9)
    cut = np.sort(x_of(parent))[-hits - 1]
    for ensemble in (parent, parent.resample(100_000)):
        state = x_of(ensemble) > cut
        with pytest.raises(UnreliableEstimateError, match="State b"):
            ensemble.free_energy_difference(~state, state)
        with pytest.raises(UnreliableEstimateError, match="State a"):
            ensemble.free_energy_difference(state, ~state)
        with pytest.raises(UnreliableEstimateError, match=r"values\[:, 1\]"):
            ensemble.average(np.stack([x_of(ensemble) > 0, state], axis=1))
        if hits:
            with pytest.raises(UnreliableEstimateError, match="upper side"):
                ensemble.average(3.0 * state)


def test_always_and_nearly_always_come_with_a_bound(rng):
    ensemble = noisy(rng, 10_000, 0.5)
    always = np.ones(len(ensemble), bool)
    for values in (always, always.astype(float)):
        assert ensemble.average(values).value == 1
        assert 1.96 * ensemble.average(values).error == pytest.approx(3 / ensemble.ess)
    assert ensemble.free_energy_difference(always, always).error > 0 * KT
    assert_agrees(ensemble.average(x_of(ensemble) < 3.5), 1 - 2.326e-4, 0.002)


def test_a_few_heavy_exceptions_are_not_nearly_always(rng):
    exceptions = np.arange(100_000) < 3
    ensemble = ensemble_of(rng.normal(size=100_000), np.where(exceptions, math.log(300), 0.0))
    with pytest.raises(UnreliableEstimateError):
        ensemble.average(~exceptions)


def test_heavy_tails_are_named(rng):
    with pytest.raises(UnreliableEstimateError, match="heavy tail"):
        noisy(rng, 300_000, 0.001).free_energy()
    with pytest.raises(UnreliableEstimateError, match="upper side"):
        noisy(rng, 100_000, 0.9).average(rng.pareto(0.8, 100_000))


def test_averages_keep_shapes_and_units(rng):
    ensemble = noisy(rng, 2000, 0.8)
    values = rng.normal(size=(2000, 2, 3)).astype(np.float32)
    estimate = ensemble.average(values * unit.angstrom)
    assert estimate.value.unit == estimate.error.unit == unit.angstrom
    np.testing.assert_allclose(estimate.value / unit.angstrom, np.tensordot(ensemble.weights, values, 1))
    assert estimate.error[1, 2] / unit.angstrom == pytest.approx(ensemble.average(values[:, 1, 2]).error)
    listed = ensemble.average([float(value) * unit.angstrom for value in values[:, 0, 0]])
    assert listed.value / unit.angstrom == pytest.approx(estimate.value[0, 0] / unit.angstrom)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.average(np.zeros(99)), r"shape \(100, ...\)"),
        (lambda e: e.average(1.0), "one row"),
        (lambda e: e.average(lambda x: x), "real numbers"),
        (lambda e: e.average([[1.0]] * 99 + [[1.0, 2.0]]), "one array"),
        (lambda e: e.average([1 * unit.nanometer] * 99 + [1.0]), "one unit"),
        (lambda e: e.average([1 * unit.nanometer] * 99 + [1 * unit.kelvin]), "one unit"),
        (lambda e: e.average(np.ma.masked_less(x_of(e), 0)), "masked"),
        (lambda e: e.free_energy_surface(np.ma.log(x_of(e))), "masked"),
        (lambda e: e.free_energy_difference(np.arange(100), np.arange(100)), "boolean mask"),
        (lambda e: e.free_energy_difference(np.ones(100, bool), np.ones((100, 1), bool)), "State b"),
        (lambda e: e.resample(0), "1 or more"),
        (lambda e: e.resample(2.5), "whole number"),
        (lambda e: e.seed("simulation"), "Simulation or Context"),
        (lambda e: Ensemble.merge([]), "one or more"),
        (lambda e: Ensemble.merge(e), "list"),
    ],
)
def test_bad_input_names_its_cause(rng, call, message):
    with pytest.raises(FalconError, match=message):
        call(noisy(rng, 100, 0.9))


def test_estimates_print_to_their_precision():
    assert str(Estimate(9.87654 * unit.kilojoule_per_mole, 0.0432 * unit.kilojoule_per_mole)) == "9.877 ± 0.043 kJ/mol"
    assert str(Estimate(np.array([1.0, 1234.5]), np.array([0.0, 321.0]))) == "[1 ± 0, 1234 ± 321]"


def test_arrays_handed_out_are_shared_but_cannot_be_changed(rng):
    ensemble = noisy(rng, 100, 0.9)
    assert np.shares_memory(ensemble.positions._value, ensemble.positions._value)
    for array in (ensemble.positions._value, x_of(ensemble), ensemble.weights, ensemble.log_weights):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    trajectory = ensemble.to_mdtraj()
    np.testing.assert_array_equal(trajectory.xyz, ensemble.positions._value)
    assert trajectory.topology.n_bonds == 1
    trajectory.center_coordinates()
    assert not ensemble.positions._value[:, 0].any()
    assert pickle.loads(pickle.dumps(ensemble)).ess == ensemble.ess


def test_a_copy_that_the_memory_cannot_hold_is_refused(rng, monkeypatch):
    ensemble = noisy(rng, 1000, 0.9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(FalconError, match="memory is free"):
        ensemble.to_mdtraj()


def test_diagnostics_by_hand(rng):
    log_weights = np.concatenate([np.zeros(90), [math.log(8), math.log(2)], np.full(8, -np.inf)])
    diagnostics = ensemble_of(rng.normal(size=100), log_weights, np.where(np.arange(100) == 91, -1, 1)).diagnostics
    assert diagnostics.ess == pytest.approx(96**2 / (90 + 64 + 4))
    assert diagnostics.largest_weight == pytest.approx(0.08)
    assert diagnostics.negative_share == pytest.approx(0.02)
    assert diagnostics.zero_share == 0.08
    assert "round-trip error   0.01" in str(diagnostics)


@pytest.mark.parametrize("make", [lambda rng: noisy(rng, 5000, 0.4), lambda rng: populations(rng, 32, 200)])
@pytest.mark.parametrize("n", [500, 5000, 200_000])
def test_copies_add_no_information(rng, make, n):
    parent = make(rng)
    for child in (parent.resample(n), parent.resample(n).resample(n)):
        assert len(child) == n
        np.testing.assert_allclose(child.weights, 1 / n)
        assert child.ess <= min(parent.ess, n + 1e-6)
        assert str(child.free_energy()) == str(parent.free_energy())
        assert_agrees(child.average(x_of(child)), 0, 0.1)
        # An error bar is itself an estimate, and the copies leave out the lightest draws.
        assert child.average(x_of(child)).error > 0.97 * parent.average(x_of(parent)).error


def test_resampling_shuffles_and_does_not_hide_bad_weights(rng):
    x = np.sort(rng.normal(size=5000))
    assert abs(x_of(ensemble_of(x, np.zeros(5000)).resample(5000))[:400].mean()) < 4 / 20
    child = pareto(rng, 100_000, 0.9).resample(200)
    for call in (child.free_energy, lambda: child.average(x_of(child))):
        with pytest.raises(UnreliableEstimateError):
            call()


@pytest.mark.parametrize("correlation", [0.0, 0.05, 1.0])
def test_ess_of_populations_follows_their_correlation(rng, correlation):
    ensemble = populations(rng, 400, 50, correlation, spread=0)
    # The variance of 400 families is known to √(2 / 400) = 7%.
    assert ensemble.ess == pytest.approx(20_000 / (1 + 49 * correlation), rel=0.28)


def test_too_few_populations_are_refused(rng):
    with pytest.raises(UnreliableEstimateError, match="SMC populations"):
        populations(rng, 3, 10_000).free_energy()


def test_merging_pools_the_draws_and_keeps_families_apart(rng):
    a, b = noisy(rng, 1000, 0.5), noisy(rng, 3000, 0.5)
    merged = Ensemble.merge([a, b])
    np.testing.assert_array_equal(merged.log_weights, np.concatenate([a.log_weights, b.log_weights]))
    z_a, z_b, z = (math.exp(-part.free_energy().value / KT) for part in (a, b, merged))
    assert z == pytest.approx(z_a / 4 + 3 * z_b / 4)
    copies = [populations(rng, 20, 10, correlation=1, spread=0) for _ in range(2)]
    assert Ensemble.merge(copies).ess == pytest.approx(40)


def test_merging_refuses_shared_draws_and_other_targets(rng):
    def make(**options):
        return ensemble_of(rng.normal(size=50), np.zeros(50), **options)

    a, b = make(), make()
    refused = [
        ([a, a], "share draws"),
        ([Ensemble.merge([a, b]), b], "share draws"),
        ([make(streams=frozenset("x")), make(streams=frozenset("x"))], "share draws"),
        ([a, a.resample(10)], "Merge first"),
        ([a, make(origin="other")], "one target"),
        ([a, make(temperature=310.0)], "one target"),
    ]
    for parts, message in refused:
        with pytest.raises(FalconError, match=message):
            Ensemble.merge(parts)
