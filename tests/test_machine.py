"""The limits on threads and memory that users and machines set."""

import math
import os
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from test_energy_forces import lattice, make_nonbonded, system_of

from openmmfalcon import BatchedEnergy, FalconError, arguments, machine
from openmmfalcon.energy import _native


def write_files(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize("energy", ["auto", "context"])
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, 6),
        ({"torch": 2}, 2),
        ({"openmm": "3"}, 3),
        ({"openmm": "0"}, 6),
        ({"affinity": 4}, 4),
        ({"quota": 1.5}, 2),
        ({"quota": 0.1}, 1),
        ({"torch": 1, "argument": 5.0}, 5),
    ],
)
def test_native_calls_get_the_tightest_limit(monkeypatch, energy, limits, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: limits.get("torch", 6))
    monkeypatch.setenv("OPENMM_CPU_THREADS", limits.get("openmm", ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(limits.get("affinity", 8)), raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: limits.get("quota", math.inf))
    used, run_stages, run_contexts = [], _native.run_stages, _native.run_contexts
    monkeypatch.setattr(_native, "run_stages", lambda *given: used.append(given[5]) or run_stages(*given))
    monkeypatch.setattr(_native, "run_contexts", lambda *given: used.append(len(given[1])) or run_contexts(*given))
    system = system_of(make_nonbonded(np.random.default_rng(0)))
    BatchedEnergy(system, energy=energy, threads=limits.get("argument")).forces(lattice(20))
    assert max(used) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, math.inf),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "400000 100000"}, 2),
        ("0::/job", {"other/cpu.max": "100000 100000"}, math.inf),
        ("4:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_quotas_of_both_versions_of_control_groups(tmp_path, membership, files, expected):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    write_files(tmp_path, texts | ({"proc/self/cgroup": membership} if membership else {}))
    assert machine.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize("name", ["job/memory.max", "memory/job/memory.limit_in_bytes"])
def test_an_ensemble_must_fit_in_the_jobs_memory(tmp_path, monkeypatch, name):
    limit = psutil.Process().memory_info().rss + 10**8
    texts = {"proc/self/cgroup": "0::/job/step\n5:memory:/job/step", f"sys/fs/cgroup/{name}": str(limit)}
    write_files(tmp_path, texts | {"sys/fs/cgroup/job/step/memory.max": "max"})
    monkeypatch.setattr(machine, "memory_limit", partial(machine.memory_limit, tmp_path))
    arguments.check_fits_in_memory(100_000, 22)
    with pytest.raises(FalconError, match=r"need 0\.3 GB, and 0\.1 GB of memory is free"):
        arguments.check_fits_in_memory(1_000_000, 22)
