"""What only a real GPU can show. `bash scripts/gpu.sh` runs these, and the `cuda` cases of the energy tests."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openmm
import pytest
import torch
from exact import KT, assert_agrees, assert_same, chain_free_energy, degrees
from molecules import chain, peptide
from openmm import app, unit
from simulated_gpu import GPU, needs_gpu
from test_energy_forces import reference

from openmmfalcon import BatchedEnergy, FalconSampler
from openmmfalcon.energy.scorer import Scorer

PLATFORMS = [openmm.Platform.getPlatform(i).getName() for i in range(openmm.Platform.getNumPlatforms())]
pytestmark = needs_gpu
needs_cuda_platform = pytest.mark.skipif("CUDA" not in PLATFORMS, reason="needs OpenMM's CUDA platform")


def cuda_context(system, positions, index=0, precision="mixed"):
    platform = openmm.Platform.getPlatformByName("CUDA")
    properties = {"DeviceIndex": str(index), "Precision": precision}
    context = openmm.Context(system, openmm.LangevinMiddleIntegrator(300, 1, 0.001), platform, properties)
    context.setPositions(positions)
    return context


def shaken(start, count):
    return start + np.random.default_rng(0).normal(0, 0.004, (count, *start.shape))


def assert_uses_gpu_kernels(description, device=GPU):
    assert f"CUDA kernels ({device}" in description and "disagreed" not in description, description


@needs_cuda_platform
@pytest.mark.parametrize(
    ("sequence", "files", "options"),
    [
        ("ACE ALA NME", ("amber99sbildn.xml", "amber99_obc.xml"), {}),
        (
            "ALA ALA ALA ALA ALA ALA",
            ("amber14-all.xml", "implicit/obc1.xml"),
            {"nonbondedMethod": app.CutoffNonPeriodic, "nonbondedCutoff": 2 * unit.nanometer},
        ),
        ("ACE ALA SER NME", ("amber14-all.xml", "implicit/gbn2.xml"), {"constraints": app.HBonds}),
    ],
)
def test_kernels_agree_with_the_cuda_context(sequence, files, options):
    system, _, start = peptide(sequence, files, **options)
    context, positions = cuda_context(system, start, precision="double"), shaken(start, 200)
    batched = BatchedEnergy(context)
    found = zip(positions, batched.energies(positions)._value, batched.forces(positions)._value, strict=True)
    for conformation, energy, forces in found:
        context.setPositions(conformation)
        state = context.getState(getEnergy=True, getForces=True)
        assert abs(energy - state.getPotentialEnergy()._value) < 0.01
        np.testing.assert_allclose(forces, state.getForces(asNumpy=True)._value, rtol=1e-4, atol=0.1)
    assert_uses_gpu_kernels(repr(batched))


@needs_cuda_platform
@pytest.mark.parametrize("energy", ["auto", "context"])
def test_forces_without_kernels_are_scored_on_the_contexts_own_gpu(energy):
    system, _, start = peptide("ACE ALA NME")
    system.addForce(openmm.RMSDForce(1.1 * start))
    last, positions = torch.cuda.device_count() - 1, shaken(start, 20)
    batched = BatchedEnergy(cuda_context(system, start, last, "double"), energy=energy)
    np.testing.assert_allclose(batched.energies(positions)._value, reference(system, positions)[0], rtol=0, atol=0.01)
    assert "OpenMM's CUDA platform" in repr(batched)
    if energy == "auto":
        assert_uses_gpu_kernels(repr(batched), torch.device("cuda", last))


@needs_cuda_platform
def test_clashes_condemn_no_kernel_though_they_overflow_the_cuda_contexts_forces():
    system, _, start = peptide("ACE ALA NME")
    batched = BatchedEnergy(cuda_context(system, start))
    for scale in (1e-3, 0.03, 0.3):
        batched.energies(np.random.default_rng(0).normal(0, scale, (16, *start.shape)))
    assert_uses_gpu_kernels(repr(batched))


def test_threads_and_streams_change_nothing():
    system, _, start = peptide("ACE ALA NME")
    scorer, batch = Scorer(system, positions=start), torch.tensor(shaken(start, 4000), device=GPU)
    expected = scorer.energies(batch).cpu()

    def on_own_stream(part):
        with torch.cuda.stream(torch.cuda.Stream(GPU)):
            # A kernel launched on any other stream would start before its positions had been made.
            delay = torch.ones(4096, 4096, device=GPU).matrix_power(2)[0, 0] * 0
            return scorer.energies(part + delay, exact=False).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat(list(pool.map(on_own_stream, batch.split(500)))), expected)


def test_scratch_does_not_grow_with_the_batch():
    system, _, start = peptide("ACE ALA NME")
    scorer, some = Scorer(system, positions=start), torch.tensor(shaken(start, 1000), dtype=torch.float32, device=GPU)
    batch = some.repeat(2000, 1, 1)
    torch.cuda.reset_peak_memory_stats(GPU)
    before = torch.cuda.memory_allocated(GPU)
    energies, forces = scorer.energies_and_forces(batch)
    assert torch.cuda.max_memory_allocated(GPU) - before - forces.nbytes - energies.nbytes < 2**30
    assert torch.equal(energies, scorer.energies_and_forces(some)[0].repeat(2000))


@pytest.fixture(scope="module", params=["internal", "cartesian"])
def chain_sampler(request):
    system, _, positions = chain(4)
    return FalconSampler(system, positions, seed=0, cache=False, device="cuda", architecture=request.param).train()


@pytest.mark.parametrize("refine", [False, True])
def test_free_energy_of_a_chain(chain_sampler, refine):
    ensemble = chain_sampler.sample(100_000, refine=refine)
    assert_agrees(ensemble.free_energy(), chain_free_energy(4), 0.03)
    assert_agrees(ensemble.average(abs(degrees(ensemble, [0, 1, 2, 3])) > 120), 1 / 3, 0.01)
    assert_uses_gpu_kernels(chain_sampler.summary())


def test_a_model_trained_on_the_gpu_opens_on_the_cpu(chain_sampler, tmp_path):
    system, _, positions = chain(4)
    chain_sampler.save(tmp_path / "model")
    on_cpu = FalconSampler(system, positions, seed=1, model=tmp_path / "model", device="cpu")
    assert_same(on_cpu.sample(30_000).free_energy(), chain_sampler.sample(30_000).free_energy(), 0.05)


def assert_same_log_weights_as_on_the_cpu(sampler):
    """From the same noise. Draws that weigh nothing are left out: rounding matters in a clash, or beside a fold."""
    model, log_weights = sampler._model, []
    noise = torch.randn(2000, model.proposal.n_noise, generator=torch.Generator().manual_seed(0))
    for device in (GPU, torch.device("cpu")):
        with torch.no_grad():
            positions, log_q, _ = copy.deepcopy(model.proposal).to(device)(noise.to(device), model.times().to(device))
        log_weights.append((-sampler._target().scorer.energies(positions) / KT - log_q).cpu())
    on_gpu, on_cpu = log_weights
    weighty = on_cpu > on_cpu.nan_to_num(-torch.inf).quantile(0.9, interpolation="lower") - 5
    assert weighty.sum() > 100
    assert (on_gpu - on_cpu)[weighty].abs().max() < 0.01


def test_the_gpu_does_not_move_a_chains_log_weights(chain_sampler):
    assert_same_log_weights_as_on_the_cpu(chain_sampler)


@pytest.fixture(scope="module")
def dipeptide_on_gpu():
    return FalconSampler(peptide("ACE ALA NME")[0], seed=1, cache=False, device="cuda")


@pytest.mark.parametrize("refine", [False, True])
def test_the_dipeptide_agrees_with_the_cpu(dipeptide_on_gpu, dipeptide_sampler, refine):
    on_gpu, on_cpu = dipeptide_on_gpu.sample(200_000, refine=refine), dipeptide_sampler.sample(200_000)
    assert_same(on_gpu.free_energy(), on_cpu.free_energy(), 0.03)
    assert_same(*(each.average(each.potential_energies) for each in (on_gpu, on_cpu)), 0.3)
    assert_uses_gpu_kernels(dipeptide_on_gpu.summary())


def test_the_gpu_does_not_move_the_dipeptides_log_weights(dipeptide_on_gpu):
    assert_same_log_weights_as_on_the_cpu(dipeptide_on_gpu.train())


@needs_cuda_platform
@pytest.mark.parametrize("energy", ["auto", "context"])
def test_the_sampler_follows_a_cuda_context(energy):
    system, _, positions = chain(4)
    last = torch.cuda.device_count() - 1
    sampler = FalconSampler(cuda_context(system, positions, last), seed=0, energy=energy)
    assert_agrees(sampler.sample(20_000).free_energy(), chain_free_energy(4), 0.02)
    assert f"cuda:{last}" in sampler.summary()
    assert ("OpenMM's CUDA platform" if energy == "context" else "CUDA kernels") in sampler.summary()
