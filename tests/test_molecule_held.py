"""What is held, and the check of it."""

import math

import mdtraj
import numpy as np
import openmm
import pytest
import torch
from molecules import chain, generic, peptide
from openmm import app

from openmmfalcon.energy.contexts import make_context
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.held import HeldCentre, HeldCheck, HeldConfiguration, HeldTorsion
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.potential import energy_of
from openmmfalcon.molecule.snapshot import Snapshot


def perceived(smiles, **options):
    system, _, positions = generic(smiles)
    return perceive(Snapshot(system, positions), **options)


def axes(molecule):
    return [torsion.atoms[1:3] for torsion in molecule.held.torsions]


def stereocentres(molecule):
    return [held.centre for held in molecule.held.stereogenic().centres]


def with_dihedral(molecule, atoms, degrees):
    x = molecule.positions.copy()
    _, j, k, _ = atoms
    moving = list(molecule.chemistry.graph.distances(k, avoiding=(j,)))
    turn = math.radians(degrees) - geometry.dihedral(x, atoms)
    x[moving] = (x[moving] - x[k]) @ geometry.rotation(x[k] - x[j], turn) + x[k]
    return x


@pytest.fixture(scope="module")
def dipeptide():
    return peptide("ACE ALA NME")


@pytest.mark.parametrize(
    ("smiles", "expected"),
    [
        ("ClC=CCl", [(1, 2)]),
        ("CC=CC=CC", [(1, 2), (3, 4)]),
        ("CN(C)C=CC=O", [(3, 4)]),
        ("CC=NC", [(1, 2)]),
        ("CC=[N+]C", [(1, 2)]),
        ("CN=C(N)N", [(1, 2)]),
        ("c1ccccc1N=NC", [(6, 7)]),
        ("C1CCCC=CCC1", [(4, 5)]),
        ("CC(=O)NCC(=O)NC", [(1, 3), (5, 7)]),
        ("CC(=O)N1CCCC1C(=O)NC", [(8, 10)]),
        ("NCC(=O)NCC(=O)N", [(2, 4)]),
        ("C1CCC=CC1", []),
        ("CC(=O)NC", []),
        ("NCC(=O)Nc1ccccc1", []),
        ("CNC(=O)NC", []),
        ("CC(=O)OC", []),
        ("CNC(N)=[N+]", []),
        ("CNC(C)=[N+]C", []),
        ("c1ccccc1[N+](=O)[O-]", []),
        ("c1ccccc1-c1ccccc1", []),
        ("CC#CC", []),
    ],
)
def test_held_torsions(smiles, expected):
    assert axes(perceived(smiles)) == expected


def test_a_diene_is_read_from_its_valences_when_all_its_bonds_look_alike():
    system, _, positions = generic("CC=CC=CC")
    system.getForce(0).setBondParameters(2, 2, 3, 0.13, 5e5)
    system.getForce(2).addTorsion(1, 2, 3, 4, 2, math.pi, 100)
    assert axes(perceive(Snapshot(system, positions))) == [(1, 2), (3, 4)]


@pytest.mark.parametrize(
    ("smiles", "stereogenic", "pyramidal"),
    [
        ("CC(O)CC", [1], []),
        ("CC(C)CO", [], []),
        ("CCNC", [], []),
        ("CS(=O)CC", [1], [1]),
        ("CS(=O)C", [], [1]),
        ("CP(CC)O", [1], [1]),
        ("CN1CC1C", [1, 3], [1]),
        ("N12CCC(CC1)CC2", [], [0]),
        ("C1CCN2CCCC2C1", [7], []),
        ("CC1CCC(C)CC1", [1, 4], []),
        ("CC1CCC2(CC1)CCC2", [], []),
        ("decalin", [3, 8], []),
        ("norbornane", [], []),
        ("CC(O)C(O)C(O)C", [1, 3, 5], []),
        ("CC=C1CCC(C)CC1", [5], []),
    ],
)
def test_held_centres(smiles, stereogenic, pyramidal):
    molecule = perceived(smiles)
    assert stereocentres(molecule) == stereogenic
    by_size = {n: [held.centre for held in molecule.held.centres if len(held.neighbours) == n] for n in (3, 4)}
    assert by_size[3] == pyramidal
    assert by_size[4] == [atom for atom in molecule.atoms if sum(atom in bond for bond in molecule.bonds) == 4]


def test_an_allene_is_held_only_if_the_force_field_gives_it_a_barrier():
    system, _, positions = generic("CC=C=CC")
    free = perceive(Snapshot(system, positions))
    assert not free.held.torsions
    assert "barrier below" in free.notes[0]
    system.getForce(2).addTorsion(0, 1, 3, 4, 2, 0, 80)
    (left,), (right,) = (perceive(Snapshot(system, hand * positions)).held.torsions for hand in (1, -1))
    assert (left.kind, left.atoms, abs(left.value), left.value) == ("allene", (0, 1, 3, 4), math.pi / 2, -right.value)


def test_united_atoms():
    """CH2 weighs what N does, so only the barrier and the bond length keep butane from being a diazene."""
    system, _, positions = chain(4, masses=[15.035, 14.01, 14.01, 15.035], length=0.14, barrier=12)
    assert not perceive(Snapshot(system, positions)).held.torsions
    system, _, positions = chain(4, masses=[15.035, 14.027, 14.027, 15.035], length=0.153, barrier=0)
    system.getForce(2).addTorsion(0, 1, 2, 3, 2, math.pi, 100)
    butane = perceive(Snapshot(system, positions))
    assert (butane.elements, butane.held.torsions) == ((None,) * 4, ())
    system, _, positions = chain(4, masses=[15.035, 13.019, 13.019, 15.035], length=0.133, angle=2.1, barrier=0)
    system.getForce(2).addTorsion(0, 1, 2, 3, 2, math.pi, 100)
    assert axes(perceive(Snapshot(system, positions))) == [(1, 2)]


def test_a_united_stereocentre_is_held_and_must_agree_with_its_improper():
    system, _, positions = chain(4, masses=[15.035, 13.019, 14.027, 15.035], length=0.153)
    system.addParticle(35.45)
    system.getForce(0).addBond(1, 4, 0.178, 2e5)
    for end in (0, 2):
        system.getForce(1).addAngle(end, 1, 4, 1.9, 500)
    positions = np.vstack([positions, positions[1] + [0, 0.1, 0.147]])
    improper = openmm.CustomTorsionForce(f"200*(theta-({geometry.dihedral(positions, (1, 0, 2, 4))}))^2")
    improper.addTorsion(1, 0, 2, 4)
    system.addForce(improper)
    assert stereocentres(perceive(Snapshot(system, positions))) == [1]
    with pytest.raises(FalconError, match="minimising flips it"):
        _ = perceive(Snapshot(system, -positions)).positions


@pytest.mark.parametrize("braced", [True, False])
def test_a_four_armed_bead_has_a_hand_unless_it_is_freely_jointed(braced):
    system, _, _ = chain(3, angle_stiffness=100 * braced)
    for arm in (system.addParticle(20), system.addParticle(30)):
        system.getForce(0).addBond(1, arm, 0.2, 5e4)
        for other in {0, 2, 3} - {arm} if braced else ():
            system.getForce(1).addAngle(other, 1, arm, 1.9, 100)
    assert len(perceive(Snapshot(system)).held.centres) == braced


class Wrapped:
    """A classical System behind a Python function, as a stand-in for a machine-learned potential."""

    def __init__(self, system):
        self.system, self.context = system, None

    def __getstate__(self):
        return {"system": self.system, "context": None}

    def __call__(self, state):
        self.context = self.context or make_context(self.system, {})
        self.context.setPositions(state.getPositions(asNumpy=True))
        return energy_of(self.context), self.context.getState(getForces=True).getForces(asNumpy=True)._value


@pytest.mark.skipif(not hasattr(openmm, "PythonForce"), reason="needs OpenMM 8.5")
def test_a_learned_potential_takes_its_bonds_from_the_topology(dipeptide):
    classical, topology, positions = dipeptide
    system = openmm.System()
    for atom in topology.atoms():
        system.addParticle(atom.element.mass)
    system.addForce(openmm.PythonForce(Wrapped(classical)))
    expected = perceive(Snapshot(classical, positions)).identity
    assert perceive(Snapshot(system, positions, topology=topology)).identity == expected
    assert perceive(Snapshot(system, topology=topology)).identity == expected
    with pytest.raises(FalconError, match="pass a topology"):
        perceive(Snapshot(system, positions))
    with pytest.raises(FalconError, match="ångström"):
        perceive(Snapshot(system, 10 * positions, topology=topology))


def test_identity_is_that_of_the_isomer(dipeptide):
    system, topology, positions = dipeptide
    molecule = perceive(Snapshot(system, positions))
    integrator = openmm.LangevinMiddleIntegrator(600, 5, 0.001)
    integrator.setRandomNumberSeed(1)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(with_dihedral(molecule, (4, 6, 8, 14), 60))
    other_forcefield = app.ForceField("amber14-all.xml").createSystem(topology)
    for _ in range(10):
        integrator.step(100)
        hot = perceive(Snapshot(other_forcefield, Snapshot(context).positions, topology=topology, temperature=400))
        assert (hot.held, hot.identity) == (molecule.held, molecule.identity)

    cis = perceive(Snapshot(system, with_dihedral(molecule, (1, 4, 6, 8), 10), topology=topology))
    assert "ACE1:C-ALA2:N is cis" in cis.notes[0]
    assert "peptide bond ACE1:CH3-ACE1:C-ALA2:N-ALA2:CA: cis" in cis.held.describe(cis.label)
    assert abs(geometry.dihedral(cis.positions, (1, 4, 6, 8))) < 0.5
    mirrored = perceive(Snapshot(system, -positions))
    rigid = perceive(Snapshot(app.ForceField("amber14-all.xml").createSystem(topology, constraints=app.HBonds)))
    assert len({other.identity for other in (molecule, cis, mirrored, rigid)}) == 4
    assert perceived("CCl").identity != perceived("CF").identity


def test_torsions_are_freed_and_held_by_index_or_name(dipeptide):
    system, topology, positions = dipeptide
    snapshot = Snapshot(system, positions, topology=topology)
    for free in ([(4, 6)], (6, 4), [(5, 4, 6, 7)], np.array([[4, 6]]), [("ACE1:C", "ALA2:N")]):
        assert axes(perceive(snapshot, free=free)) == [(14, 16)]
    assert axes(perceive(snapshot, hold=[("ALA2:N", "CA"), (4, 6)])) == [(4, 6), (6, 8), (14, 16)]
    for options, message in [
        ({"hold": [(4, 8)]}, "not bonded"),
        ({"hold": [(4, 5)]}, "Nothing turns"),
        ({"hold": [(4, 6, 8)]}, "does not name a torsion"),
        ({"hold": "phi"}, "No atom is called"),
        ({"free": [("C", "N")]}, "Several atoms.*ACE1:C, ALA2:C"),
        ({"free": [(4, 99)]}, "0 to 21"),
        ({"free": [(4, 6)], "hold": [(6, 4)]}, "both"),
    ]:
        with pytest.raises(FalconError, match=message):
            perceive(snapshot, **options)


@pytest.mark.parametrize(
    ("smiles", "atoms", "starts", "expected"),
    [
        ("butane", (0, 1, 2, 3), (35, 95), 60),
        ("butane", (0, 1, 2, 3), (160, -150), 180),
        ("methylacetamide", (0, 1, 3, 4), (-40, 20), 0),
        ("Cc1cccc(F)c1-c1c(C)cccc1Cl", (1, 7, 8, 9), (-60, -120), -90),
    ],
)
def test_a_named_torsion_is_held_about_the_ideal_value_of_its_basin(smiles, atoms, starts, expected):
    system, _, positions = generic(smiles)
    molecule = perceive(Snapshot(system, positions))
    for degrees in starts:
        held = perceive(Snapshot(system, with_dihedral(molecule, atoms, degrees)), hold=[atoms]).held
        assert held.torsions == (HeldTorsion(atoms, math.radians(expected)),)


def test_only_a_hindered_unsymmetrical_biaryl_is_pointed_out():
    assert "atropisomer" in perceived("Cc1cccc(F)c1-c1c(C)cccc1Cl").notes[0]
    assert not perceived("Cc1cccc(F)c1-c1c(C)cccc1Cl", free=[(7, 8)]).notes
    assert not perceived("Cc1cccc(C)c1-c1c(C)cccc1Cl").notes
    assert not perceived("Cc1ccccc1-c1ccccc1Cl").notes


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("n_centres", [0, 1, 2])
@pytest.mark.parametrize("n_torsions", [0, 1, 2])
def test_the_scripted_check_agrees_with_determinants_and_mdtraj(n_centres, n_torsions):
    centres = (HeldCentre(0, (1, 2, 3, 4), -1, True), HeldCentre(5, (0, 2, 4), 1, True))[:n_centres]
    torsions = (HeldTorsion((0, 1, 2, 3), math.pi), HeldTorsion((5, 3, 4, 1), -math.pi / 3))[:n_torsions]
    x = np.random.default_rng(0).normal(size=(500, 6, 3)).astype(np.float32)
    expected = np.ones(len(x), dtype=bool)
    for held in centres:
        origin, *others = held.corners
        expected &= held.sign * np.linalg.det(x[:, others] - x[:, [origin]]) > 0
    for held in torsions:
        expected &= np.cos(mdtraj.compute_dihedrals(mdtraj.Trajectory(x, None), [held.atoms])[:, 0] - held.value) > 0
    check = torch.jit.script(HeldCheck(HeldConfiguration(centres, torsions)))
    np.testing.assert_array_equal(check(torch.from_numpy(x).permute(1, 2, 0)), expected)
    assert check(torch.full((6, 3, 1), torch.nan)).item() == (not centres + torsions)
    assert not HeldCheck(HeldConfiguration(centres, torsions)).state_dict()
