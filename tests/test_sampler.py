"""What a user can rely on: seeds, files, the cache, refusals, and nothing of theirs changed."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import openmm
import pytest
import torch
from exact import assert_same
from molecules import chain, generic
from openmm import app, unit

from openmmfalcon import Ensemble, FalconError, FalconSampler, UnreliableEstimateError
from openmmfalcon.io.model_file import StoredModel, read_model, write_model
from openmmfalcon.training.learner import Learner


@pytest.fixture
def sampler_for(butane, butane_model):
    return lambda **options: FalconSampler(butane[0], butane[2], model=butane_model, **options)


@pytest.fixture
def rounds(monkeypatch):
    """Grows by one for each round of training."""
    calls, original = [], Learner.round
    monkeypatch.setattr(Learner, "round", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


def beads(**options):
    system, _, positions = chain(4)
    return FalconSampler(system, positions, **options)


def same(a, b):
    return np.array_equal(a.positions._value, b.positions._value) and np.array_equal(a.log_weights, b.log_weights)


@pytest.mark.parametrize("refine", [False, True])
def test_a_seed_repeats_the_draws_and_each_call_is_fresh(sampler_for, refine):
    first, second = sampler_for(seed=5), sampler_for(seed=5)
    a, b = first.sample(300, refine=refine), first.sample(300, refine=refine)
    assert same(a, second.sample(300, refine=refine))
    assert same(b, second.sample(300, refine=refine))
    assert not same(a, b)
    assert not same(sampler_for().sample(300, refine=refine), sampler_for().sample(300, refine=refine))
    assert len(Ensemble.merge([a, b])) == 600
    with pytest.raises(FalconError, match="share draws"):
        Ensemble.merge([a, sampler_for(seed=5).sample(300, refine=refine)])


def test_the_thread_count_changes_neither_training_nor_draws():
    allowed = torch.get_num_threads()
    ensembles = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        ensembles.append(beads(seed=3, cache=False).sample(5000))
        assert torch.get_num_threads() == threads
    torch.set_num_threads(allowed)
    assert same(*ensembles)


@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("n", [1, 7, 2049, 1e3])
def test_exactly_n_draws_with_the_energies_of_the_context(butane, sampler_for, n, refine):
    ensemble = sampler_for().sample(n, refine=refine)
    assert ensemble.positions.shape == (n, 14, 3)
    assert ensemble.weights.sum() == pytest.approx(1)
    context = openmm.Context(butane[0], openmm.VerletIntegrator(1), openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(ensemble.positions[-1])
    energy = context.getState(getEnergy=True).getPotentialEnergy()
    assert abs(energy - ensemble.potential_energies[-1]) < 0.01 * unit.kilojoule_per_mole


def test_scoring_by_context_gives_the_same_weights(sampler_for):
    fast, slow = (sampler_for(seed=1, energy=energy).sample(500) for energy in ("auto", "context"))
    np.testing.assert_allclose(fast.log_weights, slow.log_weights, atol=2e-3)


def test_the_users_objects_and_global_state_are_left_alone(butane):
    system, topology, positions = butane
    simulation = app.Simulation(topology, system, openmm.LangevinMiddleIntegrator(320, 1, 0.001))
    simulation.context.setPositions(positions)
    simulation.context.setVelocitiesToTemperature(320, 1)

    def everything():
        state = simulation.context.getState(getPositions=True, getVelocities=True, getParameters=True)
        serialized = [openmm.XmlSerializer.serialize(each) for each in (system, state, simulation.integrator)]
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        return serialized, torch.get_rng_state().tolist(), numpy_state, torch.get_num_threads(), 1e-320 * 0.5 > 0

    before = everything()
    ensemble = FalconSampler(simulation).sample(1000)
    ensemble.resample(10)
    assert everything() == before
    assert ensemble.temperature == 320 * unit.kelvin
    assert ensemble.topology is topology


def test_the_users_torch_settings_do_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            assert beads(seed=0).sample(1000).ess_fraction > 0.9
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_changed_system_is_noticed(butane, butane_model):
    system = copy.deepcopy(butane[0])
    sampler = FalconSampler(system, butane[2], model=butane_model)
    system.getForce(0).setBondParameters(0, 0, 1, 0.16, 1e5)
    with pytest.raises(FalconError, match="has changed"):
        sampler.sample(10)


def test_the_cache_serves_its_own_key_only_and_heals(rounds, cache_folder):
    first = beads(seed=1).sample(100)
    (entry,) = cache_folder.glob("*.safetensors")
    rounds.clear()
    assert same(first, beads(seed=1).train().sample(100))
    assert not rounds
    entry.write_bytes(entry.read_bytes()[:-9])
    for options in ({"seed": 1}, {"seed": 2}, {"seed": 1, "temperature": 301}, {"seed": 1, "cache": False}):
        rounds.clear()
        beads(**options).sample(100)
        assert rounds
    assert len(list(cache_folder.glob("*.safetensors"))) == 3


def test_interrupted_training_is_resumed(rounds, monkeypatch, cache_folder):
    counting = Learner.round

    def interrupted(*arguments):
        if len(rounds) == 8:
            raise KeyboardInterrupt
        return counting(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "round", interrupted)
        beads().sample(10)
    resumed = beads()
    assert "cut short" in resumed.summary()
    assert resumed.sample(1000).ess_fraction > 0.9
    record = read_model(next(cache_folder.glob("*.safetensors"))).metadata["record"]
    assert record["finished"]
    assert record["rounds"] == len(rounds) > 8


def test_a_second_call_of_train_goes_on(rounds):
    sampler = beads().train()
    first = len(rounds)
    sampler.train()
    assert len(rounds) > first


def test_a_saved_model_needs_no_training_and_stays_the_same(sampler_for, butane, rounds, tmp_path):
    sampler_for().save(tmp_path / "again")
    again = FalconSampler(butane[0], butane[2], model=tmp_path / "again", seed=1)
    assert same(sampler_for(seed=1).sample(100), again.sample(100))
    assert not rounds


def test_a_model_fits_any_labelling_of_equivalent_hydrogens(sampler_for, butane, butane_model, rounds):
    mirrored = FalconSampler(butane[0], -butane[2], model=butane_model, seed=1).sample(10_000)
    assert mirrored.ess_fraction > 0.8
    assert_same(mirrored.free_energy(), sampler_for(seed=2).sample(10_000).free_energy(), 0.02)
    assert not rounds


def test_foreign_and_damaged_models_are_refused(butane, butane_model, tmp_path):
    for system, _, positions in (generic("CCCO"), generic("butane", app.HBonds)):
        with pytest.raises(FalconError, match="another molecule"):
            FalconSampler(system, positions, model=butane_model)
    write_model(tmp_path / "empty", StoredModel({}, read_model(butane_model).metadata))
    with pytest.raises(FalconError, match="damaged"):
        FalconSampler(butane[0], butane[2], model=tmp_path / "empty")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[(lambda n=n: beads().sample(n), "n must be") for n in (0, -1, 2.5, "9", None, True, float("nan"))],
        (lambda: beads().sample(10**13), "memory"),
        (lambda: beads().sample(10, steps=0), "steps"),
        (lambda: beads().batches(10, steps=10**9), "at most 10,000"),
        (lambda: beads().sample(10, refine="yes"), "refine"),
        (lambda: beads().train(time_limit=-1), "time_limit"),
        (lambda: beads().save("no/such/folder/model"), "folder"),
        (lambda: beads(seed=-1), "seed"),
        (lambda: beads(temperature=0), "temperature"),
        (lambda: beads(energy="fast"), "energy"),
        (lambda: beads(architecture="other"), "architecture"),
        (lambda: beads(device="tpu"), "device"),
    ],
)
def test_bad_arguments_are_refused_before_training(call, message, rounds):
    with pytest.raises(FalconError, match=message):
        call()
    assert not rounds


def test_summary(dipeptide_sampler):
    summary = dipeptide_sampler.summary()
    assert summary.count("torsion about") == 5
    assert all(word in summary for word in ("300 K", "peptide bond", "vector kernels", "cpu", "natural"))


def test_import_is_light():
    heavy = "{'mdtraj', 'scipy', 'matplotlib', 'torch._dynamo', 'sympy'}"
    code = f"import sys, openmmfalcon; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_batches_add_up_and_merge(sampler_for):
    batches = list(sampler_for().batches(2500, 1000))
    assert [len(batch) for batch in batches] == [1000, 1000, 500]
    assert Ensemble.merge(batches).ess > 2000


def test_sampling_to_a_stated_precision(sampler_for):
    def mean_energy(ensemble):
        return ensemble.average(ensemble.potential_energies)

    goal = 0.008 * unit.kilocalorie_per_mole
    ensemble = sampler_for(seed=0).sample_until(mean_energy, goal)
    assert goal / 1.5 < mean_energy(ensemble).error <= goal
    assert len(ensemble) > 20_000
    with pytest.raises(UnreliableEstimateError, match="times the goal"):
        sampler_for().sample_until(mean_energy, 1e-4, max_draws=30_000)
    with pytest.raises(UnreliableEstimateError, match="still refused"):
        sampler_for().sample_until(lambda each: each.average(np.zeros(len(each), bool)), 0.1, max_draws=30_000)
    with pytest.raises(FalconError, match="does not fit"):
        sampler_for().sample_until(mean_energy, 1 * unit.nanometer, max_draws=1000)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("data/format-*.safetensors")), ids=lambda path: path.stem
)
def test_models_of_every_released_format_still_work(path, rounds):
    system, _, positions = generic("OC1CCOC1", app.HBonds)
    sampler = FalconSampler(system, positions, model=path, seed=0)
    # It was stored after a weaker coverage check than today's.
    assert not sampler._model.record.is_covered
    assert sampler.sample(10_000).ess_fraction > 0.8
    assert not rounds
