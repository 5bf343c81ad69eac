"""The Cartesian architecture end to end, against exact answers and the internal model."""

import copy
import math
import re
from contextlib import suppress

import numpy as np
import openmm
import pytest
import torch
from exact import KT, angle_integral, assert_agrees, assert_same, bond_integral, degrees
from molecules import chain, generic
from openmm import app

from openmmfalcon import Cartesian, Estimate, FalconError, FalconSampler, UnreliableEstimateError
from openmmfalcon.flow.continuous import ContinuousFlow
from openmmfalcon.flow.grids import GRID_KINDS, time_grid
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.weights import MAX_NEGATIVE_SHARE
from openmmfalcon.molecule.labelling import as_held
from openmmfalcon.training import baselines, cartesian_trainer
from openmmfalcon.training.cartesian_fit import Recipe

TINY = {"width": 8, "blocks": 1, "conditioning": 8, "batch_size": 16}
# TIP3P's bonds and angle, which are all of one molecule's energy.
WATER_FREE_ENERGY = -KT * math.log(
    8 * math.pi**2 * bond_integral(0.09572, 462750.4) ** 2 * angle_integral(1.82421813418, 836.8)
)


def beads(n, **options):
    """Soft bonds, which a few seconds of training can learn."""
    system, _, positions = chain(n, stiffness=2e3, angle_stiffness=40.0, **options)
    return system, positions


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.fixture(scope="module")
def water():
    return app.ForceField("tip3p.xml").createSystem(generic("O")[1], rigidWater=False)


@pytest.fixture(scope="module")
def example():
    """Its output and its model, once the first test has run it."""
    return {}


@pytest.fixture
def model_file(example, run_example, tmp_path):
    if not example:
        example.update(output=run_example("cartesian_model.py", 600), model=tmp_path / "water.safetensors")
    return example["model"]


@pytest.fixture
def trained(water, model_file):
    return FalconSampler(water, model=model_file, seed=1)


@pytest.fixture
def frames():
    return beads(3)[1] + np.random.default_rng(0).normal(0, 0.02, (500, 3, 3))


def test_it_gives_the_exact_free_energy_and_agrees_with_the_internal_model(trained, example):
    internal, cartesian = (
        Estimate(*map(float, pair)) for pair in re.findall(r"([\d.]+) ± ([\d.]+)", example["output"])
    )
    assert_agrees(cartesian, WATER_FREE_ENERGY, largest_error=0.07)
    assert_same(cartesian, internal, largest_error=0.07)
    diagnostics = trained.sample(1000).diagnostics
    assert diagnostics.ess_fraction > 0.3 and diagnostics.negative_share < MAX_NEGATIVE_SHARE
    assert diagnostics.coverage < 0.002 and diagnostics.round_trip_error < 0.3
    assert re.search(r"6 centred Cartesian.*width 32, 3 blocks.*-step flow map", trained.summary(), re.S)


def test_few_step_and_dopri5_weights_give_the_same_answer(trained):
    few_steps, target = trained.sample(2000).free_energy(), trained._target()
    target.proposal.flow = flow = ContinuousFlow(target.proposal.flow)
    value, error = Estimator(draw(target, 600, time_grid(1), np.random.SeedSequence(0))).free_energy()
    assert error * KT < 0.15 and flow.evaluations > 40
    assert_agrees(few_steps, value * KT, largest_error=0.08, expected_error=error * KT)


def test_smc_keeps_the_free_energy(trained):
    assert_agrees(trained.sample(512, refine=True).free_energy(), WATER_FREE_ENERGY, largest_error=0.2)


def test_another_grid_is_checked_and_then_right_or_refused(trained):
    assert_agrees(trained.sample(2000, steps=6, grid="cosine").free_energy(), WATER_FREE_ENERGY, largest_error=0.15)
    # As if the jumps of some grid were far too long.
    trained._model.proposal.flow.network.rescale(4.0)
    with pytest.raises(UnreliableEstimateError, match="steps=2 on the uniform grid"):
        trained.sample(100, steps=2, grid="uniform")


@pytest.mark.parametrize("grid", GRID_KINDS)
def test_the_internal_model_takes_every_grid(butane, butane_model, grid):
    default, other = (
        FalconSampler(butane[0], butane[2], model=butane_model, seed=0).sample(2000, steps=3, grid=each)
        for each in (None, grid)
    )
    assert np.array_equal(default.log_weights, other.log_weights) == (grid == "uniform")
    assert_same(default.free_energy(), other.free_energy(), largest_error=0.05)


def test_an_export_gives_the_same_draws(water, trained, tmp_path):
    trained.export(tmp_path / "water.pt")
    loaded = FalconSampler.from_torchscript(water, tmp_path / "water.pt", seed=1)
    assert loaded._exported is not None
    np.testing.assert_allclose(loaded.sample(100).log_weights, trained.sample(100).log_weights, atol=1e-4)


def test_rounded_products_that_the_user_allowed_do_not_reach_the_likelihood(trained):
    proposal, noise = trained._model.proposal.requires_grad_(False), torch.randn(200, 6, generator=seeded())
    exact = copy.deepcopy(proposal).double()(noise.double(), time_grid(4, "edm"))[1]
    assert (proposal(noise, time_grid(4, "edm"))[1] - exact).abs().max() < 1e-3
    torch.set_float32_matmul_precision("medium")
    try:
        assert (proposal(noise, time_grid(4, "edm"))[1] - exact).abs().max() < 1e-5
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_separately_trained_inverse_beats_the_reversed_jumps(trained):
    flow, times = trained._model.proposal.flow, time_grid(2, "cosine")
    inverse, before = copy.deepcopy(flow), baselines.inverse_error(flow, flow, times, 1000, seeded())
    list(
        baselines.fit_inverse(inverse, flow, times, Recipe(learning_rate=2e-3, batch_size=64, iterations=100), seeded())
    )
    assert baselines.inverse_error(inverse, flow, times, 1000, torch.Generator().manual_seed(1)) < 0.8 * before


def test_the_continuous_baseline_trains_the_same_network():
    """Its data are noise of half the width."""
    flow = FalconSampler(*beads(3), architecture=Cartesian(blocks=1))._model.proposal.flow
    noise, recipe = flow.space.sample(2000, seeded()), Recipe(learning_rate=0.02, batch_size=64, iterations=100)
    list(baselines.fit_continuous(flow, noise / 2, recipe, seeded(), path="variance-preserving"))
    assert ContinuousFlow(flow, "midpoint")(noise[:200], time_grid(4))[0].std() == pytest.approx(0.5, abs=0.05)


def test_a_trajectory_that_misses_basins_is_found_out_and_the_model_learns_them(caplog):
    def is_trans(ensemble):
        return abs(degrees(ensemble, range(4))) > 120

    system, positions = beads(4, barrier=20.0)
    internal = FalconSampler(system, positions, seed=0).sample(6000).resample(6000)
    sampler = FalconSampler(system, positions, architecture=Cartesian(blocks=2, iterations=250), seed=0)
    ensemble = sampler.train(internal.positions[is_trans(internal)]).sample(3000, refine=False)
    missed = float(re.search(r"all but misses about (\d+)%", caplog.text)[1])
    assert 30 < missed < 100 and 0.15 < is_trans(ensemble).mean() < 0.6 and ensemble.diagnostics.coverage < 0.01
    # So short a training may leave weights too uneven for an estimate, but never a wrong one.
    with suppress(UnreliableEstimateError):
        assert_agrees(ensemble.average(is_trans(ensemble)), 1 / 3, largest_error=0.08)


def test_virtual_sites_are_placed_and_add_nothing_to_z():
    system, positions = beads(2)
    system.setVirtualSite(system.addParticle(0), openmm.TwoParticleAverageSite(0, 1, 0.25, 0.75))
    sampler = FalconSampler(system, [*positions, [0.25, 0.75] @ positions], architecture=Cartesian(**TINY))
    draws = draw(sampler._target(), 40_000, time_grid(1), np.random.SeedSequence(0))
    np.testing.assert_allclose(draws.positions[:, 2], [0.25, 0.75] @ draws.positions[:, :2], atol=1e-6)
    value, error = Estimator(draws).free_energy()
    assert abs(value + math.log(4 * math.pi * bond_integral(stiffness=2e3))) < 4 * error < 0.04


def test_mirror_images_have_no_weight():
    system, topology, positions = generic("C(F)(Cl)Br")
    proposal = FalconSampler(system, positions, topology=topology, architecture=Cartesian(**TINY))._model.proposal
    noise = torch.randn(100, 12, generator=seeded())
    (drawn, log_q, _), (_, mirrored, _) = proposal(noise), proposal(-noise)
    volumes = torch.linalg.det(drawn[:, 2:] - drawn[:, 1:2]) * np.linalg.det(positions[2:] - positions[1])
    assert torch.equal(log_q == math.inf, volumes < 0) and torch.equal(mirrored == math.inf, volumes > 0)


def test_frames_with_equivalent_atoms_swapped_are_relabelled():
    system, topology, positions = generic("CC(C)O")
    molecule = FalconSampler(system, positions, topology=topology)._molecule
    hydrogens, methyls = np.arange(12), np.arange(12)
    hydrogens[[4, 5]], methyls[[0, 2, 4, 5, 6, 8, 9, 10]] = [5, 4], [2, 0, 8, 9, 10, 4, 5, 6]
    frames = positions[np.array([np.arange(12), hydrogens, methyls, hydrogens])]
    assert molecule.held.contains(frames).sum() == 1
    relabelled = as_held(frames, molecule)
    assert molecule.held.contains(relabelled).tolist() == [True] * 4
    ends = np.array(molecule.bonds).T
    assert np.linalg.norm(relabelled[:, ends[0]] - relabelled[:, ends[1]], axis=2).max() < 0.16


def test_training_is_cached_resumed_repeated_and_continued(frames, monkeypatch):
    def sampler(**options):
        return FalconSampler(*beads(3), architecture=Cartesian(iterations=20, **TINY), seed=0, **options)

    def weights(of):
        return torch.cat([each.flatten() for each in of._model.proposal.parameters()])

    def interrupt(self, stage, done, ess=None):
        if stage == "learning" and done > 0.2:
            raise KeyboardInterrupt

    with torch.inference_mode():
        first = weights(sampler(cache=False).train(frames))
    assert torch.equal(first, weights(sampler(cache=False).train(frames)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cartesian_trainer.Progress, "update", interrupt)
        sampler().train(frames)
    assert "cut short" in sampler().summary() and sampler()._model.record.rounds == 5
    resumed = sampler().train()
    assert resumed._model.record.rounds == 20 and "cut short" not in resumed.summary()
    assert torch.equal(weights(sampler().train()), weights(resumed))
    assert resumed.train()._model.record.rounds == 40
    assert "not trained" in FalconSampler(*beads(3), architecture=Cartesian(iterations=21, **TINY), seed=0).summary()


def test_a_time_limit_replaces_the_iterations_unless_it_is_a_cap(frames):
    endless = FalconSampler(*beads(3), architecture=Cartesian(objective="meanflow", iterations=10**6, **TINY))
    assert "cut short" in endless.train(frames, time_limit=0.2).summary()
    brief = FalconSampler(*beads(3), architecture=Cartesian(iterations=2, **TINY))
    assert brief.train(frames, time_limit=100, thorough=False)._model.record.rounds == 2


def test_a_brief_second_training_does_not_spoil_the_model(trained):
    def ess():
        return Estimator(draw(trained._target(), 400, time_grid(4, "edm"), np.random.SeedSequence(0))).ess

    rounds, before = trained._model.record.rounds, ess()
    record = trained.train(trained.sample(1000).resample(1000).positions, time_limit=0.3)._model.record
    assert record.rounds > rounds and record.finished and record.heavy_shares is None
    assert ess() > 0.7 * before


def test_a_model_is_only_a_warm_start_at_another_temperature(water, model_file, trained):
    sampler = FalconSampler(water, temperature=360, model=model_file, architecture=Cartesian(cycle_weight=3))
    torch.testing.assert_close(sampler._model.proposal.state_dict(), trained._model.proposal.state_dict())
    assert "not trained" in sampler.summary() and sampler._model.witnesses is None
    assert (sampler._model.recipe.cycle_weight, sampler._model.recipe.iterations) == (3, 600)


def test_the_papers_model_is_the_default_for_a_peptide_and_a_cpu_says_that_it_is_too_slow(dipeptide_sampler):
    sampler = FalconSampler(dipeptide_sampler._snapshot.system, architecture="cartesian", device="cpu")
    assert re.search(r"width 192, 6 blocks and 3,1\d\d,\d+ parameters", sampler.summary())
    assert sampler._model.recipe.objective == "meanflow" and sampler._model.recipe.cycle_weight == 10
    with pytest.raises(FalconError, match=r"22 atoms would take this CPU about \d+ hours"):
        sampler.sample(10)
    assert "_teacher" not in vars(sampler._keeper)


def test_a_constrained_system_is_refused():
    system, _, positions = generic("hydrogen_sulfide", constraints=app.HBonds)
    with pytest.raises(FalconError, match="constraints=None"):
        FalconSampler(system, positions, architecture="cartesian")


@pytest.mark.parametrize(
    "settings",
    [{"width": 0}, {"width": 33}, {"blocks": 1.5}, {"objective": "x"}, {"cycle_weight": -1}, {"learning_rate": 0}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(FalconError, match=next(iter(settings))):
        FalconSampler(*beads(3), architecture=Cartesian(**settings))


def test_a_file_that_is_not_what_was_asked_for_is_refused(water, model_file, butane, butane_model):
    with pytest.raises(FalconError, match="width=32, not 64"):
        FalconSampler(water, model=model_file, architecture=Cartesian(width=64))
    with pytest.raises(FalconError, match="another molecule"):
        FalconSampler(*beads(4), model=model_file)
    with pytest.raises(FalconError, match="architecture 'internal'"):
        FalconSampler(butane[0], butane[2], model=butane_model, architecture="cartesian")
