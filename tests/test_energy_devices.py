"""The scorer on each device, what stands in for a GPU's kernels when they fail, and the choice of device."""

import pickle
import re
import sys
from unittest.mock import Mock

import numpy as np
import openmm
import pytest
import torch
from molecules import peptide
from simulated_gpu import GPU
from test_energy_forces import lattice, make_nonbonded, reference, system_of, with_sites
from test_energy_scorer import KJ, corrupt_bond_kernel

from openmmfalcon import BatchedEnergy
from openmmfalcon.energy import contexts, cuda_driver, cuda_kernels
from openmmfalcon.energy.cuda_source import cuda_source
from openmmfalcon.energy.devices import CPU, resolve_device
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.errors import FalconError

pytest_plugins = ["simulated_gpu"]


@pytest.fixture(scope="module")
def dipeptide():
    system, _, start = peptide("ACE ALA NME")
    return system, start + np.random.default_rng(0).normal(0, 0.004, (300, *start.shape))


def assert_right(scorer, system, positions, device=GPU):
    energies, forces = reference(system, positions)
    batch = torch.tensor(positions, device=device)
    found = [scorer.energies(batch), *scorer.energies_and_forces(batch)]
    assert [each.device for each in found] == [device] * 3
    for values, expected, tolerance in zip(found, (energies, energies, forces), (0.005, 0.005, 0.1), strict=True):
        np.testing.assert_allclose(values.cpu().numpy(), expected, rtol=1e-4 if values.ndim > 1 else 0, atol=tolerance)
    assert scorer.audit(batch, found[0])


def rewrite_kernels(monkeypatch, old, new):
    monkeypatch.setattr(cuda_kernels, "cuda_source", lambda program: cuda_source(program).replace(old, new))


def springs():
    force = openmm.HarmonicBondForce()
    force.addBond(0, 1, 0.3, 100)
    return system_of(force)


def test_a_distant_peptide_is_scored_where_its_tensor_lies(dipeptide, device):
    system, positions = dipeptide
    scorer = Scorer(system)
    assert_right(scorer, system, positions + 1e4, device)
    assert scorer.vectorised
    assert scorer.describe(device).startswith("vector kernels" if device == CPU else "CUDA kernels (cuda:0")
    assert_right(pickle.loads(pickle.dumps(scorer)), system, positions[:2], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_do_not_depend_on_the_batch(dipeptide, device, dtype, monkeypatch):
    system, positions = dipeptide
    scorer = Scorer(system)
    batch = torch.tensor(positions, dtype=dtype, device=device)
    energies, forces = scorer.energies_and_forces(batch)
    assert (energies.dtype, forces.dtype, forces.is_contiguous()) == (torch.float64, dtype, True)
    monkeypatch.setattr(cuda_kernels, "_MOST_WORK", 1)
    for rows in (slice(0), slice(1), slice(3, 132), slice(None, None, 2)):
        assert all(map(torch.equal, scorer.energies_and_forces(batch[rows]), (energies[rows], forces[rows])))


def test_bad_rows_give_nan_and_the_context_redoes_an_overflow(device):
    system = system_of(make_nonbonded(np.random.default_rng(0), openmm.NonbondedForce.CutoffNonPeriodic))
    positions = lattice(4)
    positions[0, 11, 2], positions[1, 6, 0], positions[2, 11] = np.nan, np.inf, positions[2, 1] + 1e-5
    scorer, batch = Scorer(system), torch.tensor(positions, device=device)
    assert scorer.energies(batch, exact=False).isfinite().tolist() == [False, False, False, True]
    energies, forces = (each.cpu().numpy() for each in scorer.energies_and_forces(batch))
    assert np.isnan(energies[:2]).all() and np.isnan(forces[:2]).all()
    for found, expected in zip((energies, forces), reference(system, positions[2:]), strict=True):
        np.testing.assert_allclose(found[2:], expected, rtol=1e-4, atol=0.01)
    assert scorer.vectorised and "in place of" not in scorer.describe(device)


@pytest.mark.parametrize("mode", ["auto", "context"])
def test_virtual_sites_and_forces_without_kernels(device, mode):
    system, sites = with_sites(system_of(make_nonbonded(np.random.default_rng(1)), openmm.RMSDForce(lattice()[0])))
    positions = lattice(spacing=0.6)
    positions[:, sites] = 0
    with torch.inference_mode():
        scorer = Scorer(system, mode=mode)
        assert_right(scorer, system, positions, device)
    assert ("kernels" in scorer.describe(device)) == (mode == "auto")


def test_scoring_without_the_context_never_waits_for_the_gpu(dipeptide, simulated_gpu):
    system, positions = dipeptide
    scorer, batch = Scorer(system, positions=positions[0]), torch.tensor(positions, device=GPU)
    scorer.energies(batch)
    before = simulated_gpu.waits
    scorer.energies(batch, exact=False)
    scorer.energies_and_forces(batch, exact=False)
    assert simulated_gpu.waits == before > 0


def test_a_larger_molecule_needs_no_new_source(simulated_gpu):
    compiled = []
    for sequence in ("ACE ALA NME", "ACE ALA ALA ALA NME"):
        assert Scorer(peptide(sequence)[0]).describe(GPU).startswith("CUDA kernels")
        compiled.append(cuda_driver.load_kernel.cache_info().misses)
    assert compiled[0] == compiled[1] > 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("syntax", 'NVRTC_ERROR_COMPILATION.*"nonsense" is undefined'),
        ("architecture", "NVRTC_ERROR_INVALID_OPTION"),
        ("driver", "CUDA_ERROR_NO_BINARY_FOR_GPU"),
        ("bindings", r'pip install "cuda-bindings==13\.\*"'),
        ("energies", "disagreed"),
        ("forces", "disagreed"),
    ],
)
def test_the_cpu_stands_in_for_a_gpu_whose_kernels_fail_and_says_so(simulated_gpu, monkeypatch, caplog, fault, reason):
    driver = sys.modules["cuda.bindings.driver"]
    match fault:
        case "syntax":
            rewrite_kernels(monkeypatch, "energy += recent", "energy += nonsense")
        case "architecture":
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (1, 0))
        case "driver":
            monkeypatch.setattr(driver, "cuModuleLoadData", lambda _: (getattr(driver.CUresult, reason), None))
        case "bindings":
            monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
        case "energies":
            rewrite_kernels(monkeypatch, "+= energy;", "+= energy + 0.1;")
        case "forces":
            rewrite_kernels(monkeypatch, "float& p11 =", "float p11 =")  # drops what one coordinate is given
    scorer = Scorer(springs())
    assert_right(scorer, springs(), lattice())
    assert scorer.vectorised
    assert re.search(f"^vector kernels .* the CPU in place of cuda:0 .*{reason}", scorer.describe(GPU))
    assert len(caplog.records) == 1 and re.search(reason, caplog.text)


def test_an_audit_of_copies_finds_a_gpu_that_is_wrong_only_far_from_the_start(simulated_gpu, monkeypatch):
    rewrite_kernels(monkeypatch, "+= energy;", "+= energy + (energy > 10);")
    scorer, stretched = Scorer(springs(), positions=lattice()[0]), torch.tensor(4 * lattice())
    stale = scorer.energies(stretched.to(GPU)).cpu()
    assert scorer.describe(GPU).startswith("CUDA kernels")
    assert not scorer.audit(stretched, stale)
    assert "in place of cuda:0" in scorer.describe()
    assert not scorer.audit(stretched, stale)
    assert_right(scorer, springs(), stretched.numpy())
    assert scorer.vectorised


def test_a_formula_that_is_wrong_on_both_devices_costs_only_its_own_force(dipeptide, simulated_gpu, monkeypatch):
    system, positions = dipeptide
    corrupt_bond_kernel(monkeypatch, "k/2.02*(r - r0)^2")
    scorer = Scorer(system)
    assert_right(scorer, system, positions[:3])
    assert re.search(r"^CUDA kernels.* for HarmonicBondForce \(its kernel disagreed\)$", scorer.describe(GPU))


def test_a_cuda_context_checks_the_gpus_kernels_but_cannot_condemn_them_alone(simulated_gpu, monkeypatch):
    asked = []

    def create(pool, platform, original=contexts.ContextPool._create):
        context = original(pool, contexts.REFERENCE)
        if platform[0] == "CUDA":
            asked.append(platform[1])
            context.setParameter("g", 2.0)
        return context

    monkeypatch.setattr(contexts.ContextPool, "_create", create)
    force = openmm.CustomBondForce("g*r")
    force.addGlobalParameter("g", 1.0)
    force.addBond(0, 1)
    system = system_of(force)
    scorer = Scorer(system, positions=lattice()[0], platform=("CUDA", {"DeviceIndex": "0", "Precision": "single"}))
    assert not asked
    assert_right(scorer, system, lattice())
    assert asked == [{"DeviceIndex": "0", "Precision": "double"}]
    assert scorer.vectorised and scorer.describe(GPU).startswith("CUDA kernels")


def test_batched_energy_takes_arrays_and_tensors_from_anywhere(dipeptide, device, monkeypatch):
    monkeypatch.setattr("openmmfalcon.batched_energy._COORDINATES_PER_PART", {"cpu": 2 * 66, "cuda": 2 * 66})
    system, positions = dipeptide[0], dipeptide[1][:5]
    energies, forces = reference(system, positions)
    batched = BatchedEnergy(system, device=device)
    assert ("CUDA kernels" in repr(batched)) == (device != CPU)
    for given in (positions, torch.tensor(positions), torch.tensor(positions, dtype=torch.float32, device=device)):
        np.testing.assert_allclose(batched.energies(given) / KJ, energies, rtol=0, atol=0.01)
        assert batched.forces(given)._value.dtype == np.float64
        np.testing.assert_allclose(batched.forces(given)._value, forces, rtol=0, atol=0.2)
    assert batched.forces(positions[:0]).shape == (0, 22, 3)


@pytest.mark.parametrize(
    ("given", "platform", "expected"),
    [
        (None, None, "cpu"),
        (None, ("OpenCL", {"DeviceIndex": "1"}), "cpu"),
        (None, ("CUDA", {"DeviceIndex": "1"}), "cuda:1"),
        (None, ("CUDA", {"DeviceIndex": "1,0"}), "cuda:1"),
        ("cuda", ("CUDA", {"DeviceIndex": "1"}), "cuda:1"),
        ("cuda:0", ("CUDA", {"DeviceIndex": "1"}), "cuda:0"),
        ("cpu", ("CUDA", {"DeviceIndex": "1"}), "cpu"),
        ("cuda", None, "cuda:0"),
        (torch.device("cuda", 1), ("CPU", {}), "cuda:1"),
    ],
)
def test_the_device_is_the_one_named_or_else_the_contexts(simulated_gpu, monkeypatch, given, platform, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert resolve_device(given, platform) == (torch.device(expected), None)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (torch.version, "cuda", None, "built without CUDA"),
        (torch.cuda, "is_available", lambda: False, "finds no GPU"),
        (torch.cuda, "device_count", lambda: 1, "finds only cuda:0"),
        (torch, "ones", Mock(side_effect=RuntimeError("no kernel image\nadvice")), r"fails .*\(no kernel image\)"),
    ],
)
def test_an_unusable_gpu_is_refused_if_named_and_noted_if_not(simulated_gpu, monkeypatch, owner, name, value, reason):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(FalconError, match=reason):
        resolve_device("cuda:1", None)
    device, note = resolve_device(None, ("CUDA", {"DeviceIndex": "1"}))
    assert device == CPU and re.search(reason, note)


@pytest.mark.parametrize("given", ["gpu", "mps", "cuda:-1", "", 0, True, ["cuda"]])
def test_other_devices_are_refused(given):
    with pytest.raises(FalconError, match="device must be"):
        BatchedEnergy(springs(), device=given)
