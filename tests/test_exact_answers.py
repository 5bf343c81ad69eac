"""Whole runs of the sampler against integrals that are known."""

import math

import numpy as np
import openmm
import pytest
import torch
from exact import KT, angle_integral, assert_agrees, bond_integral, chain_free_energy, degrees
from molecules import chain
from scipy.integrate import quad

from openmmfalcon import FalconSampler, UnreliableEstimateError


@pytest.fixture(scope="module")
def chain_model(tmp_path_factory):
    system, _, positions = chain(5)
    path = tmp_path_factory.mktemp("chain") / "model"
    FalconSampler(system, positions, seed=0, cache=False).save(path)
    return path


@pytest.fixture
def chain_sampler(chain_model):
    system, _, positions = chain(5)
    return FalconSampler(system, positions, seed=1, model=chain_model)


def spoil(module, size):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=generator)


@pytest.mark.parametrize("options", [{}, {"steps": 4}, {"refine": True}])
def test_free_energy_of_a_chain(chain_sampler, options):
    ensemble = chain_sampler.sample(30_000, **options)
    assert_agrees(ensemble.free_energy(), chain_free_energy(5), 0.01)
    assert_agrees(ensemble.average(abs(degrees(ensemble, [0, 1, 2, 3])) > 120), 1 / 3, 0.006)


@pytest.mark.parametrize("refine", [False, True])
def test_weights_correct_a_wrong_model(chain_sampler, refine):
    proposal = chain_sampler._model.proposal
    spoil(proposal.warp, 0.04)
    proposal.stiff.cholesky.mul_(1.3)
    ensemble = chain_sampler.sample(50_000, refine=refine)
    assert refine or ensemble.ess_fraction < 0.6
    assert_agrees(ensemble.free_energy(), chain_free_energy(5), 0.03)
    assert_agrees(ensemble.average(abs(degrees(ensemble, [1, 2, 3, 4])) > 120), 1 / 3, 0.01)


@pytest.mark.parametrize("refine", [False, True])
def test_signed_weights_correct_a_folded_map_and_their_sizes_do_not(chain_sampler, refine):
    spoil(chain_sampler._model.proposal.flow, 0.2)
    ensemble = chain_sampler.sample(100_000, steps=1, refine=refine)
    assert ensemble.diagnostics.negative_share > 0.03
    estimate = ensemble.free_energy()
    assert_agrees(estimate, chain_free_energy(5), 0.03)
    unsigned = -KT * math.log(np.exp(ensemble.log_weights).mean())
    assert abs(unsigned - chain_free_energy(5)) > 8 * estimate.error._value
    with pytest.raises(UnreliableEstimateError, match="Negative weights"):
        ensemble.resample(10)


def test_free_energy_at_another_temperature_from_a_warm_start(chain_model):
    system, _, positions = chain(5)
    ensemble = FalconSampler(system, positions, temperature=450, seed=0, model=chain_model).sample(20_000)
    assert ensemble.ess_fraction > 0.9
    assert_agrees(ensemble.free_energy(), chain_free_energy(5, kt=1.5 * KT), 0.01)


def test_angle_law_of_rigid_bonds():
    system, _, positions = chain(3, rigid=True, angle_stiffness=1.0)
    ensemble = FalconSampler(system, positions, seed=0).sample(400_000)
    bonds = ensemble.positions._value[:, [0, 2]] - ensemble.positions._value[:, [1]]
    np.testing.assert_allclose(np.linalg.norm(bonds, axis=2), 0.2, rtol=1e-5)

    def moment(power, root=True):
        def density(a):
            rigid = math.sqrt(1 - math.cos(a) ** 2 / 4) if root else 1
            return math.cos(a) ** power * math.sin(a) * rigid * math.exp(-((a - 1.9) ** 2) / 2 / KT)

        return quad(density, 0, math.pi)[0]

    estimate = ensemble.average(((bonds[:, 0] * bonds[:, 1]).sum(1) / 0.04) ** 2)
    assert_agrees(estimate, moment(2) / moment(0), 0.001)
    assert abs(estimate.value - moment(2, False) / moment(0, False)) > 10 * estimate.error
    assert_agrees(ensemble.free_energy(), -KT * math.log(8 * math.pi**2 * 0.2**4 * moment(0)), 0.005)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_free_energy_of_a_straight_chain(n):
    system, _, positions = chain(n, angle=math.pi, angle_stiffness=300, barrier=0)
    bend = 2 * math.pi * angle_integral(math.pi, 300)
    expected = -KT * math.log(4 * math.pi * bond_integral() ** (n - 1) * bend ** (n - 2))
    assert_agrees(FalconSampler(system, positions, seed=0).sample(20_000).free_energy(), expected, 0.01)


@pytest.mark.parametrize("bonds", [[(0, 1), (1, 2), (2, 3)], [(0, 1), (0, 2), (0, 3), (0, 4)]])
def test_free_energy_of_freely_jointed_beads_from_a_flat_start(bonds):
    system, springs = openmm.System(), openmm.HarmonicBondForce()
    for bond in bonds:
        springs.addBond(*bond, 0.2, 5e4)
    for _ in range(len(bonds) + 1):
        system.addParticle(50)
    system.addForce(springs)
    line, cross = [(0, 0), (1, 0), (2, 0), (3, 0)], [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)]
    positions = 0.2 * np.pad(line if len(bonds) == 3 else cross, ((0, 0), (0, 1)))
    expected = -KT * len(bonds) * math.log(4 * math.pi * bond_integral())
    assert_agrees(FalconSampler(system, positions, seed=0).sample(50_000).free_energy(), expected, 0.02)


def test_free_energy_of_a_ring_of_three():
    system, _, _ = chain(3, angle_stiffness=0)
    system.getForce(0).addBond(0, 2, 0.2, 5e4)
    positions = [(0, 0, 0), (0.2, 0, 0), (0.1, 0.1732, 0)]
    # In the three side lengths, the volume element is 8π² r₁ r₂ r₃.
    expected = -KT * math.log(8 * math.pi**2 * (0.2 * math.sqrt(2 * math.pi * KT / 5e4)) ** 3)
    assert_agrees(FalconSampler(system, positions, seed=0).sample(20_000).free_energy(), expected, 0.01)


def tilt(state):
    x = state.getPositions(asNumpy=True)._value
    bond = x[1] - x[0]
    forces = np.zeros_like(x)
    forces[0] = 100 * bond / np.linalg.norm(bond)
    forces[1] = -forces[0]
    return 100 * np.linalg.norm(bond), forces


def test_a_force_without_a_kernel_is_sampled_and_not_cached(cache_folder):
    system, _, positions = chain(4)
    system.addForce(openmm.PythonForce(tilt))
    sampler = FalconSampler(system, positions, seed=0)
    assert "PythonForce" in sampler.summary()
    # The linear term shifts the first bond by −100 / k, and its energy by 100 · 0.2 − 100² / 2k.
    expected = chain_free_energy(4) + 19.9 - KT * math.log(bond_integral(0.198) / bond_integral())
    assert_agrees(sampler.sample(5_000).free_energy(), expected, 0.02)
    assert not cache_folder.exists()


def test_global_parameters_are_those_of_the_context():
    system, _, positions = chain(4, barrier=0)
    torsion = openmm.CustomTorsionForce("barrier / 2 * (1 + cos(3 * theta))")
    torsion.addGlobalParameter("barrier", 1.0)
    torsion.addTorsion(0, 1, 2, 3)
    system.addForce(torsion)
    context = openmm.Context(system, openmm.LangevinMiddleIntegrator(400, 1, 0.001))
    context.setPositions(positions)
    context.setParameter("barrier", 9.0)
    ensemble = FalconSampler(context, seed=0).sample(20_000)
    assert_agrees(ensemble.free_energy(), chain_free_energy(4, 9.0, KT * 4 / 3), 0.01)


def test_smc_intervals_hold_the_truth(chain_sampler):
    chain_sampler._model.proposal.stiff.cholesky.mul_(1.3)
    estimates = [chain_sampler.sample(2048, refine=True).free_energy() for _ in range(60)]
    z = np.array([(each.value._value - chain_free_energy(5)) / each.error._value for each in estimates])
    assert abs(z.mean()) < 4 / math.sqrt(len(z))
    assert abs(z.std() - 1) < 4 / math.sqrt(2 * len(z))
