import math

import numpy as np
import openmm
import pytest
from molecules import chain, shuffled
from openmm import app, unit
from synthetic_ensembles import KT, carbon_chain, ensemble_of, noisy

from openmmfalcon import FalconError, FalconSampler
from openmmfalcon.seeding import seed_simulation


def rigid_pair_with_a_site(temperature=300):
    system = openmm.System()
    for mass in (12, 12, 0):
        system.addParticle(mass)
    system.addConstraint(0, 1, 0.1)
    system.setVirtualSite(2, openmm.TwoParticleAverageSite(0, 1, 0.5, 0.5))
    integrator = openmm.LangevinMiddleIntegrator(temperature, 1, 0.001)
    return app.Simulation(carbon_chain(3), system, integrator, openmm.Platform.getPlatformByName("Reference"))


def along_each_axis():
    """Three conformations with weights 1/4, 3/4 and 0, a slightly stretched bond and a misplaced site."""
    positions = np.zeros((3, 3, 3), np.float32)
    positions[:, 1] = 0.101 * np.eye(3)
    log_weights = np.array([0, math.log(3), -np.inf])
    return ensemble_of(np.zeros(3), log_weights, positions=positions, topology=carbon_chain(3))


def test_seeds_follow_the_weights_and_meet_the_constraints(caplog):
    ensemble, simulation, repeats = along_each_axis(), rigid_pair_with_a_site(), 1000
    axes, kinetic = [], []
    for repeat in range(repeats):
        ensemble.seed(simulation if repeat % 2 else simulation.context)
        state = simulation.context.getState(getPositions=True, getVelocities=True)
        a, b, site = state.getPositions(asNumpy=True) / unit.nanometer
        velocities = state.getVelocities(asNumpy=True).value_in_unit(unit.nanometer / unit.picosecond)
        assert np.linalg.norm(b - a) == pytest.approx(0.1, rel=1e-4)
        np.testing.assert_allclose(site, (a + b) / 2, atol=1e-9)
        assert abs((velocities[1] - velocities[0]) @ (b - a)) < 1e-4
        axes.append(np.argmax(b - a))
        kinetic.append(6 * (velocities[:2] ** 2).sum() * unit.kilojoule_per_mole / KT)
    assert set(axes) == {0, 1}
    assert abs(np.mean(axes) - 0.75) < 4 * math.sqrt(0.75 * 0.25 / repeats)
    # Five degrees of freedom: the mean and the variance are both 5/2.
    assert abs(np.mean(kinetic) - 2.5) < 4 * math.sqrt(2.5 / repeats)
    assert not caplog.records


def test_seeding_points_out_another_system_or_temperature(caplog):
    with pytest.raises(FalconError, match=r"has 3 particles.*has 2.*explicit_water.py.*do not carry over"):
        noisy(np.random.default_rng(0), 10, 0.9).seed(rigid_pair_with_a_site())
    along_each_axis().seed(rigid_pair_with_a_site(350))
    assert "350 K" in caplog.text


def on_reference(system, integrator):
    return openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))


def test_every_kind_of_thermostat_is_noticed(caplog):
    system = rigid_pair_with_a_site().system
    along_each_axis().seed(on_reference(system, openmm.VerletIntegrator(0.001)))
    assert not caplog.records
    compound = openmm.CompoundIntegrator()
    compound.addIntegrator(openmm.LangevinMiddleIntegrator(340, 1, 0.001))
    along_each_axis().seed(on_reference(system, compound))
    system.addForce(openmm.AndersenThermostat(360, 1))
    along_each_axis().seed(on_reference(system, openmm.VerletIntegrator(0.001)))
    assert "340 K" in caplog.text and "360 K" in caplog.text


def test_another_order_of_atoms_is_refused_and_restraints_and_soft_springs_are_not():
    system, _, positions = chain(8)
    ensemble = ensemble_of(np.zeros(50), np.zeros(50), positions=np.float32([positions] * 50), topology=carbon_chain(8))

    def context(system):
        return openmm.Context(system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatformByName("Reference"))

    with pytest.raises(FalconError, match="another order"):
        ensemble.seed(context(shuffled(system, positions, [0, 2, 4, 6, 1, 3, 5, 7])[0]))
    system.getForce(0).addBond(0, 7, 0.3, 1e4)
    for accepted in map(context, (system, chain(8, length=0.1, stiffness=100.0)[0])):
        ensemble.seed(accepted)
        np.testing.assert_allclose(accepted.getState(getPositions=True).getPositions(True)._value, positions, atol=1e-6)


def test_velocities_suit_a_leapfrog_inside_a_compound_integrator():
    system, _, positions = chain(4)
    compound, velocities = openmm.CompoundIntegrator(), []
    compound.addIntegrator(openmm.VerletIntegrator(0.01))
    for integrator in (openmm.VerletIntegrator(0.01), compound):
        context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
        seed_simulation(context, positions, 300, np.random.default_rng(0))
        velocities.append(context.getState(getVelocities=True).getVelocities(True)._value)
    np.testing.assert_allclose(*velocities, atol=1e-9)


def test_a_context_takes_a_row_of_positions():
    context, ensemble = rigid_pair_with_a_site().context, along_each_axis()
    context.setPositions(ensemble.positions[1])
    found = context.getState(getPositions=True).getPositions(asNumpy=True)
    np.testing.assert_array_equal(found / unit.nanometer, ensemble.positions[1] / unit.nanometer)


def test_many_seeds_count_their_repeats_and_leave_the_simulation_alone():
    simulation = rigid_pair_with_a_site()
    along_each_axis().seeds(simulation, 1)
    along_each_axis().seed(simulation)
    simulation.step(3)

    def described():
        return openmm.XmlSerializer.serialize(simulation.context.getState(getPositions=True, getVelocities=True))

    before, seeds = described(), along_each_axis().seeds(simulation.context, 8)
    assert described() == before
    assert repr(seeds) == "<8 seeds from 2 distinct draws>"
    assert sorted(zip(seeds.rows, seeds.repeats, strict=True)) == [(0, 2)] * 2 + [(1, 6)] * 6
    assert len({state.getVelocities()[0][0]._value for state in seeds.states}) == 8
    for state, row in zip(seeds.states, seeds.rows, strict=True):
        simulation.context.setState(state)
        a, b, site = simulation.context.getState(getPositions=True).getPositions(asNumpy=True) / unit.nanometer
        np.testing.assert_allclose(b - a, 0.1 * np.eye(3)[row], atol=1e-5)
        np.testing.assert_allclose(site, (a + b) / 2, atol=1e-9)
    with pytest.raises(FalconError, match="1 or more"):
        along_each_axis().seeds(simulation, 0)


def assert_no_drift(ensemble, system, integrator, largest_error):
    """The mean energy of short runs is that of their starts."""
    context = on_reference(system, integrator)
    drifts = []
    for state in ensemble.seeds(context, 1000).states:
        context.setState(state)
        energies = []
        for _ in range(5):
            energies.append(context.getState(getEnergy=True).getPotentialEnergy()._value)
            integrator.step(7)
        drifts.append(np.mean(energies[1:]) - energies[0])
    error = np.std(drifts) / math.sqrt(len(drifts))
    assert abs(np.mean(drifts)) < 4 * error < 4 * largest_error


def test_a_seeded_run_does_not_drift(butane, butane_model):
    system, _, positions = butane
    # At so long a step, Maxwell's velocities would raise the energy by about ten errors.
    integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.002)
    integrator.setRandomNumberSeed(1)
    assert_no_drift(
        FalconSampler(system, positions, model=butane_model, seed=0).sample(10_000), system, integrator, 0.35
    )


def test_a_seeded_run_with_constraints_does_not_drift():
    system, _, positions = chain(3, masses=[50.0, 20.0, 50.0], rigid=True)
    ensemble = FalconSampler(system, positions, seed=0, cache=False).sample(10_000)
    assert_no_drift(ensemble, system, openmm.VerletIntegrator(0.02), 0.07)
