"""Whole runs on kinds of molecule, judged by symmetry, by another start, or by OpenMM's own dynamics."""

import mdtraj
import numpy as np
import openmm
import pytest
import torch
from exact import KT, assert_agrees, assert_same, degrees
from molecules import generic, shuffled
from openmm import app

from openmmfalcon import FalconSampler, UnreliableEstimateError
from openmmfalcon.inference import walkers
from openmmfalcon.training.trainer import Trainer

PHI = [4, 6, 8, 14]


def sample(system, positions, n=50_000, **options):
    return FalconSampler(system, positions, **{"seed": 0, "cache": False} | options).sample(n)


def left_handed(ensemble):
    phi = degrees(ensemble, PHI)
    return (phi > 0) & (phi < 132)


def langevin(system, positions, frames, stride):
    integrator = openmm.LangevinMiddleIntegrator(300, 10, 0.001)
    integrator.setRandomNumberSeed(1)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(positions)
    integrator.step(2000)
    for _ in range(frames):
        integrator.step(stride)
        yield context.getState(getEnergy=True, getPositions=True)


def test_alanine_dipeptide_from_a_bare_system(dipeptide_sampler):
    ensemble = dipeptide_sampler.sample(100_000)
    assert ensemble.ess_fraction > 0.8
    # From OpenMM alone: Langevin dynamics with Metropolis torsion jumps.
    assert_agrees(ensemble.average(left_handed(ensemble)), 0.0213, 0.0008, 0.0007)
    assert_agrees(ensemble.average(ensemble.potential_energies), -59.6, 0.08, 0.17)
    assert (abs(degrees(ensemble, [1, 4, 6, 8]))[ensemble.weights > 0] > 90).all()


@pytest.mark.parametrize("constraints", [app.HBonds, app.AllBonds])
def test_mean_energy_against_constrained_dynamics(constraints):
    system, _, positions = generic("C1CCOC1", constraints, hydrogen_mass=3.0)
    energies = np.array([state.getPotentialEnergy()._value for state in langevin(system, positions, 4000, 25)])
    blocks = energies.reshape(40, -1).mean(1)
    ensemble = sample(system, positions)
    assert blocks.std(ddof=1) / 40**0.5 < 0.3
    assert_agrees(ensemble.average(ensemble.potential_energies), blocks.mean(), 0.1, blocks.std(ddof=1) / 40**0.5)


def test_a_ring_flips_whichever_way_it_starts_and_however_its_atoms_are_ordered():
    system, _, positions = generic("methylcyclohexane")
    first = sample(system, positions)
    axial = abs(degrees(first, [0, 1, 2, 3])) < 110
    energies = np.where(axial != (first.average(axial).value > 0.5), first.potential_energies._value, np.inf)
    order = list(np.random.default_rng(0).permutation(len(positions)))
    second = sample(*shuffled(system, first.positions._value[energies.argmin()], order), seed=1)
    assert_same(first.free_energy(), second.free_energy(), 0.02)
    second_axial = abs(degrees(second, [order.index(atom) for atom in range(4)])) < 110
    assert_same(first.average(axial), second.average(second_axial), 0.003)


def test_mirror_image_basins_that_no_local_move_connects_are_equally_populated(monkeypatch):
    monkeypatch.setattr(walkers, "turned", lambda torsions, generator: torsions)
    system, _, positions = generic("cyclohexane")
    ensemble = sample(system, positions)
    assert_agrees(ensemble.average(degrees(ensemble, [0, 1, 2, 3]) > 0), 0.5, 0.004)


def test_an_amine_inverts():
    system, topology, positions = generic("ethylmethylamine")
    hydrogen = next(b.index for a, b in topology.bonds() if a.index == 2 and b.element.symbol == "H")
    ensemble = sample(system, positions)
    assert_agrees(ensemble.average(degrees(ensemble, [1, 2, 3, hydrogen]) > 0), 0.5, 0.004)


def test_a_double_bond_stays_unless_it_is_freed():
    system, _, positions = generic("dichloroethene")
    held, freed = sample(system, positions), sample(system, positions, free=[(1, 2)])
    assert (abs(degrees(held, [0, 1, 2, 3]))[held.weights > 0] > 90).all()
    trans = freed.average(abs(degrees(freed, [0, 1, 2, 3])) > 90)
    assert 0.1 < trans.value < 0.9
    gap = (freed.free_energy().value - held.free_energy().value)._value
    error = np.hypot(freed.free_energy().error._value, held.free_energy().error._value) / KT
    assert_agrees(trans, np.exp(gap / KT), 0.004, error)


def test_a_held_rotor_keeps_to_its_side(butane):
    ensemble = sample(butane[0], butane[2], hold=[(0, 1, 2, 3)])
    angles = np.radians(degrees(ensemble, [0, 1, 2, 3]))[ensemble.weights > 0]
    assert (np.cos(angles - np.angle(np.exp(1j * angles).mean())) > -0.1).all()


def test_virtual_sites_are_placed_and_scored():
    system, _, positions = generic("CCO")
    site = system.addParticle(0)
    system.setVirtualSite(site, openmm.OutOfPlaneSite(2, 1, 0, -0.3, 0.1, 2.0))
    system.getForce(3).addParticle(0, 0.2, 0.5)
    for atom in range(1, site):
        system.getForce(3).addException(site, atom, 0, 1, 0)
    ensemble = sample(system, np.vstack([positions, positions[2]]), 100)
    context = openmm.Context(system, openmm.VerletIntegrator(1), openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(ensemble.positions[0])
    context.computeVirtualSites()
    state = context.getState(getPositions=True, getEnergy=True)
    np.testing.assert_allclose(state.getPositions(asNumpy=True)._value, ensemble.positions._value[0], atol=1e-5)
    assert state.getPotentialEnergy()._value == pytest.approx(ensemble.potential_energies._value[0], abs=0.01)


def test_a_trajectory_that_misses_basins_ends_in_the_right_populations(butane, butane_model, tmp_path):
    system, topology, positions = butane
    truth = FalconSampler(system, positions, model=butane_model, seed=0).sample(50_000)
    anti = abs(degrees(truth, [0, 1, 2, 3])) > 120
    one_basin = truth.positions._value[degrees(truth, [0, 1, 2, 3]) // 120 == 0]
    mdtraj.Trajectory(one_basin[:500], mdtraj.Topology.from_openmm(topology)).save(tmp_path / "gauche.xtc")
    ensemble = FalconSampler(system, positions, seed=1).train(tmp_path / "gauche.xtc").sample(50_000)
    assert_same(ensemble.average(abs(degrees(ensemble, [0, 1, 2, 3])) > 120), truth.average(anti), 0.004)


@pytest.fixture
def without_a_basin(butane, butane_model):
    """A sampler whose model never proposes the central torsion beyond ±120°, and has not been checked."""
    sampler = FalconSampler(butane[0], butane[2], model=butane_model, seed=0)
    warp = sampler._model.proposal.warp
    with torch.no_grad():
        warp.last_bias[0, 0] += 12
    sampler._model.record.heavy_shares = None
    return sampler


def test_a_basin_cut_out_of_the_model_is_found_again(butane, butane_model, without_a_basin):
    truth = FalconSampler(butane[0], butane[2], model=butane_model, seed=1).sample(50_000)
    assert_same(without_a_basin.sample(50_000).free_energy(), truth.free_energy(), 0.02)


def test_a_model_that_cannot_be_repaired_raises(without_a_basin, monkeypatch):
    monkeypatch.setattr(Trainer, "train", lambda self: None)
    with pytest.raises(UnreliableEstimateError, match="Independent walkers"):
        without_a_basin.sample(1000)


def test_a_barely_trained_model_gives_no_wrong_answer(butane, butane_model):
    truth = FalconSampler(butane[0], butane[2], model=butane_model, seed=1).sample(50_000)
    ensemble = FalconSampler(butane[0], butane[2], seed=0).train(time_limit=1e-3).sample(50_000)
    assert_same(ensemble.free_energy(), truth.free_energy(), 0.2)


def test_too_few_draws_to_visit_a_neglected_basin_are_refused(butane, butane_model):
    sampler = FalconSampler(butane[0], butane[2], model=butane_model, seed=0)
    sampler._model.record.heavy_shares = [0.05, 0.05, 0.05, 0.0, 0.0]
    with pytest.raises(UnreliableEstimateError, match="so few draws"):
        sampler.sample(1000).free_energy()
    assert sampler.sample(10_000).diagnostics.problem is None
