import os
import subprocess
import sys

import numpy as np
import openmm
import pytest
from molecules import chain, generic
from openmm import app, unit

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot

REFERENCE = openmm.Platform.getPlatformByName("Reference")


def restrained_chain(k=10.0):
    system, _, positions = chain(4)
    restraint = openmm.CustomBondForce("k*(r-0.4)^2")
    restraint.addGlobalParameter("k", k)
    restraint.addBond(0, 3)
    system.addForce(restraint)
    return system, positions


def no_energy(state):
    return 0.0, np.zeros((4, 3))


def test_a_bare_system_gives_defaults():
    system, _ = restrained_chain()
    snapshot = Snapshot(system)
    assert (snapshot.positions, snapshot.topology, snapshot.platform) == (None, None, None)
    assert (snapshot.temperature, snapshot.parameters) == (300, {"k": 10})
    snapshot.system.addParticle(1)
    assert system.getNumParticles() == 4


def test_a_simulation_supplies_everything():
    system, topology, positions = generic("ethane")
    simulation = app.Simulation(topology, system, openmm.LangevinMiddleIntegrator(320, 1, 0.001), REFERENCE)
    assert Snapshot(simulation).positions is None
    simulation.context.setPositions(positions)
    snapshot = Snapshot(simulation)
    assert (snapshot.topology, snapshot.temperature, snapshot.platform) == (topology, 320, ("Reference", {}))
    np.testing.assert_array_equal(snapshot.positions, positions)
    explicit = Snapshot(simulation, positions * unit.angstrom, temperature=350 * unit.kelvin)
    assert explicit.temperature == 350
    np.testing.assert_allclose(explicit.positions, positions / 10)


def test_temperature_comes_from_any_thermostat():
    system, _, _ = chain(3)
    compound = openmm.CompoundIntegrator()
    compound.addIntegrator(openmm.NoseHooverIntegrator(280, 1, 0.001))
    for integrator in (compound, openmm.MTSLangevinIntegrator(280 * unit.kelvin, 1, 0.001, [(0, 1)])):
        assert Snapshot(openmm.Context(system, integrator, REFERENCE)).temperature == pytest.approx(280)
    system.addForce(openmm.AndersenThermostat(330, 1))
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), REFERENCE)
    context.setParameter("AndersenTemperature", 340)
    assert (Snapshot(system).temperature, Snapshot(context).temperature) == (330, 340)


@pytest.mark.parametrize("temperature", [0, -5, np.nan, np.inf, 1e6, "hot", True, 300 * unit.nanometer, [300, 310]])
def test_senseless_temperatures_are_refused(temperature):
    with pytest.raises(FalconError, match="temperature"):
        Snapshot(chain(3)[0], temperature=temperature)


def test_an_integrator_at_zero_kelvin_gives_energies_but_no_ensemble():
    snapshot = Snapshot(openmm.Context(chain(3)[0], openmm.LangevinMiddleIntegrator(0, 1, 0.001), REFERENCE))
    with pytest.raises(FalconError, match="not 0 K"):
        perceive(snapshot)


def test_inputs_of_the_wrong_kind_are_refused():
    system, _, positions = chain(3)
    for arguments, message in [
        (("system.xml",), "not str"),
        ((system, positions[:2]), r"shape \(3, 3\)"),
        ((system, positions * unit.kelvin), "unit of length"),
        ((system, "start.pdb"), "array of numbers"),
    ]:
        with pytest.raises(FalconError, match=message):
            Snapshot(*arguments)
    with pytest.raises(FalconError, match="Topology"):
        Snapshot(system, topology="start.pdb")


def test_later_changes_are_noticed():
    system, _ = restrained_chain()
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), REFERENCE)
    snapshot = Snapshot(context)
    context.setParameter("k", 5)
    with pytest.raises(FalconError, match="k from 10 to 5"):
        snapshot.check_unchanged()
    context.setParameter("k", 10)
    snapshot.check_unchanged()
    system.getForce(0).setBondParameters(0, 0, 1, 0.21, 5e4)
    with pytest.raises(FalconError, match="System has changed"):
        snapshot.check_unchanged()


def test_the_fingerprint_follows_the_energy_function_only():
    system, _ = restrained_chain()
    fingerprint = Snapshot(system).fingerprint
    system.getForce(0).setName("Renamed")
    system.getForce(0).setForceGroup(3)
    system.addForce(openmm.CMMotionRemover())
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), REFERENCE)
    assert Snapshot(context).fingerprint == fingerprint
    context.setParameter("k", 5)
    assert fingerprint != Snapshot(context).fingerprint == Snapshot(restrained_chain(5)[0]).fingerprint
    system.getForce(1).setAngleParameters(0, 0, 1, 2, 1.9, 100.001)
    assert Snapshot(system).fingerprint != fingerprint


def test_the_fingerprint_is_the_same_in_another_process():
    system, _ = restrained_chain()
    script = (
        "import sys, openmm; from openmmfalcon.molecule.snapshot import Snapshot;"
        "print(Snapshot(openmm.XmlSerializer.deserialize(sys.stdin.read())).fingerprint)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=openmm.XmlSerializer.serialize(system),
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    )
    assert output.strip() == Snapshot(system).fingerprint


@pytest.mark.skipif(not hasattr(openmm, "PythonForce"), reason="needs OpenMM 8.5")
def test_python_code_has_no_fingerprint_and_must_be_picklable():
    system, _, _ = chain(4)
    system.addForce(openmm.PythonForce(no_energy, {"scale": 2.0}))
    snapshot = Snapshot(system)
    assert (snapshot.fingerprint, snapshot.parameters) == (None, {"scale": 2})
    system.addForce(openmm.PythonForce(lambda state: no_energy(state)))
    with pytest.raises(FalconError, match="top level"):
        Snapshot(system)
