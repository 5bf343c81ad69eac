"""Short runs of the whole sampler on the simulated GPU, which fails any step that leaves a tensor on the CPU."""

import pytest
from exact import assert_agrees, assert_same, chain_free_energy
from molecules import chain

from openmmfalcon import Cartesian, FalconSampler

pytest_plugins = ["simulated_gpu"]
pytestmark = pytest.mark.usefixtures("simulated_gpu")


def test_a_chain_is_trained_and_sampled_and_its_draws_train_a_cartesian_model():
    system, _, positions = chain(4)
    sampler = FalconSampler(system, positions, seed=0, cache=False, device="cuda").train(time_limit=3)
    for refine in (True, False):
        ensemble = sampler.sample(5000, refine=refine)
        assert_agrees(ensemble.free_energy(), chain_free_energy(4), 0.1)
    assert "CUDA kernels" in sampler.summary()

    architecture = Cartesian(width=16, blocks=1, batch_size=64, iterations=5)
    cartesian = FalconSampler(system, positions, seed=0, cache=False, device="cuda", architecture=architecture)
    summary = cartesian.train(ensemble.positions).summary()
    assert "CUDA kernels" in summary and "ESS about" in summary


def test_a_model_from_the_cpu_gives_the_same_answer(butane, butane_model):
    samplers = [FalconSampler(butane[0], butane[2], seed=0, model=butane_model, device=d) for d in ("cpu", "cuda")]
    assert_same(*(sampler.sample(5000).free_energy() for sampler in samplers), 0.05)
