"""Building and relaxing the start structure."""

import copy
import math
from pathlib import Path

import mdtraj
import numpy as np
import openmm
import pytest
import torch
from molecules import STRUCTURES, generic, peptide
from openmm import app

from openmmfalcon.energy.contexts import make_context
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.potential import energy_of
from openmmfalcon.molecule.snapshot import Snapshot


def energy(system, positions):
    context = make_context(system, {})
    context.setPositions(positions)
    return energy_of(context)


def hands(topology, positions):
    """The sign at each four-bonded carbon but methyls, by residue and name, with the neighbours in order of name."""
    neighbours = {atom: [] for atom in topology.atoms()}
    for a, b in topology.bonds():
        neighbours[a].append(b)
        neighbours[b].append(a)
    signs = {}
    for atom, bonded in neighbours.items():
        if atom.name[0] == "C" and len(bonded) == 4 and sum(other.name[0] == "H" for other in bonded) < 3:
            corners = positions[[other.index for other in sorted(bonded, key=lambda other: other.name)]]
            signs[atom.residue.name, atom.name] = np.sign(np.linalg.det(corners[1:] - corners[0]))
    return signs


@pytest.mark.parametrize(
    "sequence", ["ACE ALA VAL LEU THR SER GLY NME", "ASP GLU ASN GLN LYS MET", "ARG PHE PRO TRP HIS"]
)
def test_built_peptides_match_the_protein_that_ships_with_openmm(sequence):
    protein = app.PDBFile(str(Path(app.__file__).parent / "data" / "test.pdb"))
    expected = hands(protein.topology, protein.getPositions(asNumpy=True)._value)
    _, topology, positions = peptide(sequence)
    built = hands(topology, positions)
    # That file numbers proline's ring hydrogens the other way round from every other residue's.
    compared = [key for key in built if key[0] != "PRO" or key[1] == "CA"]
    assert [built[key] for key in compared] == [expected[key] for key in compared]
    omega = mdtraj.compute_omega(mdtraj.Trajectory(positions, mdtraj.Topology.from_openmm(topology)))[1]
    assert (np.cos(omega) < -0.8).all()


def test_isoleucine_is_2s_3s_and_cysteine_and_tyrosine_are_l():
    _, topology, positions = peptide("ILE CYS TYR", ("amber14-all.xml",))
    index = {(atom.residue.name, atom.name): atom.index for atom in topology.atoms()}
    # Seen from the side away from hydrogen, these run anticlockwise.
    for residue, *names in [("ILE", "CB", "CA", "CG1", "CG2")] + [
        (r, "CA", "N", "C", "CB") for r in ("ILE", "CYS", "TYR")
    ]:
        centre, *others = (index[residue, name] for name in names)
        assert np.linalg.det(positions[others] - positions[centre]) > 0


def test_a_disulfide_leaves_cysteine_standard():
    molecule = perceive(Snapshot(generic("NC(C(=O)O)CSSCC(N)C(=O)O")[0]))
    assert "natural (L) amino acids" in molecule.notes[0]


@pytest.mark.parametrize(
    "smiles",
    [
        "S",
        "CC#N",
        "CC#CC",
        "benzene",
        "C=CC=C",
        "CS(=O)C",
        "C1CCC2(C1)CCCC2",
        "norbornane",
        "C1C2CC3CC1CC(C2)C3",
        "N12CCC(CC1)CC2",
    ],
)
def test_molecules_without_isomers_are_built_at_a_minimum(smiles):
    system, _, _ = generic(smiles)
    molecule = perceive(Snapshot(system))
    x = molecule.positions
    assert "No positions were given" in molecule.notes[0]
    assert molecule.held.contains(x[None]).all()
    np.testing.assert_array_equal(x, perceive(Snapshot(system)).positions)
    for (i, centre, k), rest in molecule.chemistry.terms.angles.items():
        assert abs(geometry.angle(x, i, centre, k) - rest) < math.radians(20)
    for step in np.random.default_rng(0).normal(scale=1e-3, size=(5, *x.shape)):
        assert energy(system, x + step) > energy(system, x)


@pytest.mark.parametrize(
    "smiles", ["CC(O)CC", "CS(=O)CC", "dichloroethene", "CC=NC", "CC1CCC(C)CC1", "decalin", "NC(CCC)C(=O)O"]
)
def test_other_isomers_need_positions(smiles):
    with pytest.raises(FalconError, match="Pass positions"):
        perceive(Snapshot(generic(smiles)[0]))


def test_a_freed_double_bond_needs_no_positions():
    assert not perceive(Snapshot(generic("dichloroethene")[0]), free=[(1, 2)]).held.torsions


def test_relaxing_leaves_a_planar_amine():
    system, _, _ = generic("N")
    flat = 0.103 * np.array([[0, 0, 0], [1, 0, 0], [-0.5, 0.75**0.5, 0], [-0.5, -(0.75**0.5), 0]])
    relaxed = perceive(Snapshot(system, flat)).positions
    assert math.degrees(geometry.angle(relaxed, 1, 0, 2)) == pytest.approx(109.5, abs=0.2)


def test_relaxing_meets_the_constraints_of_a_ring():
    system, _, positions = generic("methylcyclohexane", app.AllBonds)
    molecule = perceive(Snapshot(system, 1.1 * positions))
    for ends, length in molecule.constraints.items():
        assert math.dist(*molecule.positions[list(ends)]) == pytest.approx(length, rel=1e-9)
    assert energy(system, molecule.positions) == pytest.approx(energy(system, positions), abs=0.1)


def test_a_flat_drawing_is_inflated_unless_it_hides_a_stereocentre():
    cross = np.array([[0, 0, 0], [0.14, 0, 0], [0, 0.14, 0], [-0.14, 0, 0], [0, -0.11, 0]])
    system, _, positions = generic("C(F)(F)F")
    assert energy(system, perceive(Snapshot(system, cross)).positions) == pytest.approx(
        energy(system, positions), abs=0.01
    )
    with pytest.raises(FalconError, match="flat at the stereocentre C0"):
        perceive(Snapshot(generic("C(F)(Cl)Br")[0], cross))


def test_clashing_starts_keep_their_configuration():
    system, _, positions = peptide("ACE LEU ALA NME", ("amber99sbildn.xml",))
    molecule = perceive(Snapshot(system, positions))
    graph, rng = molecule.chemistry.graph, np.random.default_rng(0)
    held_axes = {torsion.atoms[1:3] for torsion in molecule.held.torsions}
    for _ in range(8):
        x = positions.copy()
        for j, k in sorted(set(molecule.bonds) - held_axes):
            moving = list(graph.distances(k, avoiding=(j,)))
            x[moving] = (x[moving] - x[k]) @ geometry.rotation(x[k] - x[j], rng.uniform(0, 2 * math.pi)) + x[k]
        tangled = perceive(Snapshot(system, x))
        assert tangled.held == molecule.held
        assert molecule.held.contains(tangled.positions[None]).all()
        assert energy(system, tangled.positions) < energy(system, positions) + 100


@pytest.mark.parametrize("path", sorted(STRUCTURES.glob("*.pdb")), ids=lambda path: path.stem)
def test_the_example_structures_are_the_natural_isomers(path):
    pdb = app.PDBFile(str(path))
    system = app.ForceField("amber99sbildn.xml").createSystem(pdb.topology)
    assert perceive(Snapshot(system, pdb.positions)).identity == perceive(Snapshot(system)).identity


def test_a_long_chain_is_relaxed_only_until_its_forces_are_far_below_thermal_ones():
    system, _, positions = peptide(f"ACE {'ALA ' * 20}NME", ("amber99sbildn.xml",))
    context = make_context(system, {})
    context.setPositions(positions)
    forces = context.getState(getForces=True).getForces(asNumpy=True)._value
    assert np.sqrt(np.mean(forces**2)) < 50  # about 700 kJ/(mol nm) at 300 K


def learned_springs(state):
    x = torch.tensor(state.getPositions(asNumpy=True)._value, requires_grad=True)
    energy = torch.pdist(x).square().sum()
    return energy.item(), -torch.autograd.grad(energy, x)[0].numpy()


@pytest.mark.skipif(not hasattr(openmm, "PythonForce"), reason="needs OpenMM 8.5")
@pytest.mark.parametrize("switched_off", [torch.no_grad, torch.inference_mode])
def test_a_force_that_uses_autograd_is_perceived_where_the_caller_has_it_off(switched_off):
    system, _, positions = generic("CCO")
    system = copy.deepcopy(system)
    system.addForce(openmm.PythonForce(learned_springs))
    expected = perceive(Snapshot(system, positions)).positions
    with switched_off():
        np.testing.assert_allclose(perceive(Snapshot(system, positions)).positions, expected, atol=1e-3)
