"""Bonds and elements, and the Systems that are refused."""

import math

import numpy as np
import openmm
import pytest
from molecules import chain, generic, peptide, peptide_topology, random_graph, shuffled
from openmm import app, unit

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.bonds import find_bonds
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.molecule.terms import read_terms


def bonds_of(topology):
    return tuple(sorted(tuple(sorted((a.index, b.index))) for a, b in topology.bonds()))


def elements_of(topology):
    return tuple(atom.element.symbol for atom in topology.atoms())


def refused(message, *arguments, **options):
    with pytest.raises(FalconError, match=message):
        perceive(Snapshot(*arguments, **options))


@pytest.mark.parametrize("seed", range(18))
def test_random_molecules_are_recognised_in_any_atom_order(seed):
    constraints = [None, app.HBonds, app.AllBonds][seed % 3]
    system, topology, positions = generic(random_graph(seed), constraints, [None, 3.024, 1.5, 4.0][seed % 4])
    molecule = perceive(Snapshot(system, positions))
    assert (molecule.bonds, molecule.elements) == (bonds_of(topology), elements_of(topology))
    assert (bonds_of(molecule.topology), elements_of(molecule.topology)) == (molecule.bonds, molecule.elements)
    assert len(molecule.constraints) == system.getNumConstraints()

    order = np.random.default_rng(seed).permutation(len(positions)).tolist()
    other = perceive(Snapshot(*shuffled(system, positions, order)))
    assert {tuple(sorted((order[i], order[j]))) for i, j in other.bonds} == set(molecule.bonds)
    assert other.elements == tuple(molecule.elements[atom] for atom in order)
    assert {(order[held.centre], held.stereogenic) for held in other.held.centres} == {
        (held.centre, held.stereogenic) for held in molecule.held.centres
    }
    assert {frozenset(order[atom] for atom in held.atoms[1:3]) for held in other.held.torsions} == {
        frozenset(held.atoms[1:3]) for held in molecule.held.torsions
    }


@pytest.mark.parametrize("hydrogen_mass", [2.0, 3.008, 4.0])
def test_repartitioned_masses_are_undone(hydrogen_mass):
    """At 3.008 an amide nitrogen weighs as much as a carbon."""
    system, topology, _ = peptide("ACE SER NME", ("amber99sbildn.xml",), hydrogenMass=hydrogen_mass * unit.dalton)
    assert perceive(Snapshot(system)).elements == elements_of(topology)


def test_deuterium_is_not_repartitioning():
    system, topology, _ = generic("CCO")
    for atom in range(3, 9):
        system.setParticleMass(atom, 2.014)
    assert perceive(Snapshot(system)).elements == elements_of(topology)


@pytest.mark.parametrize("smiles", ["C1CC1C", "C1CCC1", "CC#N"])
def test_urey_bradley_terms_are_not_bonds(smiles):
    system, topology, positions = generic(smiles)
    springs, angles = system.getForce(0), system.getForce(1)
    for n in range(angles.getNumAngles()):
        i, _, k, *_ = angles.getAngleParameters(n)
        springs.addBond(i, k, math.dist(positions[i], positions[k]), 8e4)
    assert perceive(Snapshot(system)).bonds == bonds_of(topology)


@pytest.mark.parametrize(("length", "stiffness"), [(0.5, 1e3), (0.2, 3e5), (0.0, 100)])
def test_restraints_are_not_bonds(length, stiffness):
    system, topology, positions = generic("OCCCCN")
    system.getForce(0).addBond(0, 5, length, stiffness)
    custom = openmm.CustomBondForce(f"{stiffness}*(r-{length})^2")
    custom.addBond(6, len(positions) - 1)
    system.addForce(custom)
    assert perceive(Snapshot(system, positions)).bonds == bonds_of(topology)


@pytest.mark.parametrize("expression", ["k*(r^2-r0^2)^2/(8*r0^2)", "scale*k/800*(1-exp(-20*(r-r0)))^2"])
def test_custom_bonds_and_angles_are_read_by_their_minima(expression):
    system, topology, _ = generic("N#CC1CC1")
    springs, angles = system.getForce(0), system.getForce(1)
    bonds, bends = openmm.CustomBondForce(expression), openmm.CustomAngleForce("k*(cos(theta)-cos(t0))^2")
    bonds.addGlobalParameter("scale", 1)
    for length, angle in (("r0", "t0"), ("k", "k")):
        bonds.addPerBondParameter(length)
        bends.addPerAngleParameter(angle)
    lengths, rest_angles = {}, {}
    for i, j, length, stiffness in map(springs.getBondParameters, range(springs.getNumBonds())):
        bonds.addBond(i, j, [length, stiffness])
        lengths[i, j] = length._value
    for i, j, k, angle, stiffness in map(angles.getAngleParameters, range(angles.getNumAngles())):
        bends.addAngle(i, j, k, [angle, stiffness])
        rest_angles[i, j, k] = angle._value
    pairs = openmm.CustomBondForce("(0.3/r)^12-(0.3/r)^6")
    pairs.addBond(0, 3)
    system.removeForce(1)
    system.removeForce(0)
    for force in (bonds, bends, pairs):
        system.addForce(force)
    molecule = perceive(Snapshot(system))
    assert molecule.bonds == bonds_of(topology)
    assert {ends: molecule.chemistry.length(*ends) for ends in lengths} == pytest.approx(lengths, abs=3e-4)
    assert {atoms: molecule.chemistry.angle(*atoms) for atoms in rest_angles} == pytest.approx(rest_angles, abs=2e-3)


def test_amoeba_rings_are_found_without_a_topology():
    topology = peptide_topology("ACE PHE NME")
    terms = read_terms(app.ForceField("amoeba2018.xml").createSystem(topology), {})
    assert find_bonds(range(topology.getNumAtoms()), terms, set()).bonds == bonds_of(topology)


@pytest.mark.parametrize("options", [{}, {"rigid": True}, {"length": 1.0, "stiffness": 50, "angle_stiffness": 0}])
def test_toy_chains_need_no_topology(options):
    system, _, _ = chain(5, masses=[1, 12, 40, 7, 100], **options)
    system.getForce(0).addBond(0, 4, 0.6, 10)
    molecule = perceive(Snapshot(system))
    assert molecule.bonds == ((0, 1), (1, 2), (2, 3), (3, 4))
    assert molecule.elements == (None,) * 5
    assert not molecule.held.centres + molecule.held.torsions
    assert math.dist(*molecule.positions[:2]) == pytest.approx(options.get("length", 0.2), rel=0.1)


def test_a_toy_ring_without_angles_is_closed():
    system, _, _ = chain(5, angle_stiffness=0, barrier=0)
    system.getForce(0).addBond(0, 4, 0.2, 5e4)
    assert len(perceive(Snapshot(system)).bonds) == 5


def test_virtual_sites_are_placed_but_are_not_atoms():
    system, topology, _ = generic("CCl")
    site = system.addParticle(0)
    system.setVirtualSite(site, openmm.TwoParticleAverageSite(1, 0, 1.5, -0.5))
    system.getForce(3).addParticle(0, 0.1, 0)
    system.getForce(0).addBond(1, site, 0.09, 1e5)
    molecule = perceive(Snapshot(system))
    assert (molecule.atoms, molecule.virtual_sites, molecule.bonds) == ((0, 1, 2, 3, 4), {5: 1}, bonds_of(topology))
    x = molecule.positions
    np.testing.assert_allclose(x[site], 1.5 * x[1] - 0.5 * x[0], atol=1e-12)


def test_periodic_and_solvated_systems_are_refused():
    system, _, _ = generic("ethane")
    system.getForce(3).setNonbondedMethod(openmm.NonbondedForce.PME)
    refused("periodic", system)
    _, topology, positions = peptide("ACE GLY NME")
    forcefield = app.ForceField("amber99sbildn.xml", "tip3p.xml")
    modeller = app.Modeller(topology, positions * unit.nanometer)
    modeller.addSolvent(forcefield, boxSize=openmm.Vec3(1.2, 1.2, 1.2))
    refused("explicit water", forcefield.createSystem(modeller.topology))


@pytest.mark.parametrize("tether", [None, 1000])
def test_two_molecules_are_refused_even_if_tethered(tether):
    system = openmm.System()
    springs = openmm.HarmonicBondForce()
    for mass in (35.45, 1.008, 19.0, 1.008):
        system.addParticle(mass)
    springs.addBond(0, 1, 0.13, 3e5)
    springs.addBond(2, 3, 0.09, 5e5)
    if tether:
        springs.addBond(0, 2, 0.4, tether)
    system.addForce(springs)
    refused(r"2 molecules.*HCl, HF", system)


@pytest.mark.parametrize("expression", ["100*(x^2+y^2+z^2)", "max(0, sqrt(x^2+y^2+z^2)-20)^2", "1e-3*z"])
def test_forces_on_absolute_position_are_refused(expression):
    system, _, positions = chain(3)
    force = openmm.CustomExternalForce(f"on*{expression}")
    force.addGlobalParameter("on", 1)
    force.addParticle(0)
    system.addForce(force)
    refused("CustomExternalForce depends on where", system, positions)
    force.setGlobalParameterDefaultValue(0, 0)
    assert perceive(Snapshot(system, positions)).n_particles == 3


def test_a_field_on_a_neutral_dipole_is_refused():
    system, _, _ = chain(3)
    force = openmm.CustomCompoundBondForce(2, "5*(z1-z2)")
    force.addBond([0, 1])
    system.addForce(force)
    refused("how it is turned", system)


def test_unsupported_particles_are_refused():
    refused("no mass", chain(3, masses=[10, 0, 10])[0])
    refused("501 particles", chain(501)[0])
    refused("fewer than two", chain(1)[0])
    system, _, _ = chain(3)
    system.addForce(openmm.DrudeForce())
    refused("Drude", system)


def test_a_system_that_openmm_cannot_run_is_refused():
    system, _, _ = chain(3)
    system.addForce(openmm.NonbondedForce())
    refused("cannot make a Context", system)


def test_macrocycles_are_refused_but_a_long_perimeter_is_not():
    refused("ring of 9 atoms", generic("C1CCCCCCCC1")[0])
    for smiles in ("C1CCCCCCC1", "c1ccc2ccccc2c1"):
        assert perceive(Snapshot(generic(smiles)[0])).bonds


def test_constraints_that_are_not_bonds_are_refused():
    topology = peptide_topology("ACE SER NME")
    forcefield = app.ForceField("amber99sbildn.xml")
    refused("not bonds.*HAngles", forcefield.createSystem(topology, constraints=app.HAngles), topology=topology)
    system = forcefield.createSystem(topology, constraints=app.AllBonds)
    assert tuple(perceive(Snapshot(system)).constraints) == bonds_of(topology)
    system.addConstraint(1, 19, 0.6)
    refused("not bonds", system)


def test_bad_positions_are_refused():
    system, topology, positions = generic("CCO")
    refused("ångström", system, 10 * positions)
    refused("0.1 times", system, positions / 10)
    refused(r"NaN or infinite at particles \[2\]", system, np.where(np.arange(9)[:, None] == 2, np.nan, positions))
    refused(
        r"MOL1:O2-MOL1:H8 \(particles 2 and 8\).*another order",
        system,
        positions[[0, 1, 2, 8, 4, 5, 6, 7, 3]],
        topology=topology,
    )
    refused("topology has 9 atoms", generic("ethane")[0], topology=topology)
    refused("bonds that the System lacks", generic("COC")[0], topology=topology)
