import os
import signal
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from clusters import local_client
from distributed import Client

from openmmfalcon import FalconError, FalconSampler
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.inference import cluster
from openmmfalcon.progress import Progress

N = 30_000
SOUND = {name: getattr(Scorer, name) for name in ("__setstate__", "energies")}


@pytest.fixture(scope="module")
def client():
    with local_client(workers=2, threads=2) as client:
        yield client


@pytest.fixture
def sampler(butane, butane_model):
    return lambda: FalconSampler(butane[0], butane[2], model=butane_model, seed=3)


def assert_identical(a, b):
    np.testing.assert_array_equal(a.positions._value, b.positions._value)
    np.testing.assert_array_equal(a.potential_energies._value, b.potential_energies._value)
    np.testing.assert_array_equal(a.log_weights, b.log_weights)
    np.testing.assert_array_equal(a.weights, b.weights)


def models_built():
    return cluster._unpack.cache_info().misses


def fault_in_a_kernel(self, arguments):
    """It appears after the check at construction, so that only an audit can find it."""
    SOUND["__setstate__"](self, arguments)
    evaluate = self._kernels.evaluate

    def faulty(forces, *rest):
        energies, found = evaluate(forces, *rest)
        return energies + 5.0 * (0 in forces), found

    self._kernels.evaluate = faulty


def other_openmm(self, *arguments, **options):
    return SOUND["energies"](self, *arguments, **options) + 5.0


def replace_methods(methods):
    for name, method in (SOUND | methods).items():
        setattr(Scorer, name, method)
    cluster._unpack.cache_clear()


@pytest.fixture
def change_workers(client):
    yield lambda **methods: client.run(replace_methods, methods)
    client.run(replace_methods, {})


@pytest.mark.parametrize(("n", "refine"), [(N, False), (5_001, True), (1, False)])
def test_a_cluster_gives_the_same_draws_and_a_worker_builds_the_model_once(client, sampler, change_workers, n, refine):
    spread = sampler().sample(n, refine=refine, executor=client)
    assert_identical(spread, sampler().sample(n, refine=refine))
    assert max(client.run(models_built).values()) == 1


def test_a_worker_drops_its_own_faulty_kernel(client, sampler, change_workers):
    change_workers(__setstate__=fault_in_a_kernel)
    spread, here = sampler().sample(6_000, executor=client), sampler().sample(6_000)
    np.testing.assert_allclose(spread.potential_energies._value, here.potential_energies._value, atol=0.01)


def test_workers_that_disagree_with_this_machine_are_refused(client, sampler, change_workers):
    change_workers(energies=other_openmm)
    with pytest.raises(FalconError, match="disagree with OpenMM's on this machine"):
        sampler().sample(100, executor=client)


def test_what_cannot_be_shipped_is_refused(client, monkeypatch):
    with pytest.raises(FalconError, match="cannot be sent"):
        list(cluster.spread(client, lambda item: item, [1]))
    module = types.ModuleType("only_on_this_machine")
    exec("def energy(item): return item", module.__dict__)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(FalconError, match=r"cannot rebuild.*only_on_this_machine"):
        list(cluster.spread(client, module.energy, [1]))


def test_other_executors_are_refused(client, sampler):
    closed = Client(client.cluster, set_as_default=False)
    closed.close()
    for executor in (ThreadPoolExecutor(1), client.cluster, "a name", closed):
        with pytest.raises(FalconError, match=r"must be a dask.distributed.Client|closed"):
            sampler().sample(10, executor=executor)


def test_a_killed_worker_loses_nothing(client, sampler, monkeypatch):
    expected = sampler().sample(5 * N)
    victims = list(client.run(os.getpid).values())[:1]
    monkeypatch.setattr(Progress, "update", lambda *_: victims and os.kill(victims.pop(), signal.SIGKILL))
    assert_identical(sampler().sample(5 * N, executor=client), expected)
    assert not victims


def test_the_example_runs(run_example):
    assert "Ensemble of 5,000 conformations" in run_example("cluster_draws.py", 5000, 1)
