import copy
import math
import re

import mdtraj
import numpy as np
import openmm
import pytest
import torch
from biases import BEADS, BOX, TORSIONS, check_force, exact_energies, in_a_box, landscape_bias, random_chains
from exact import KT
from molecules import chain, generic, peptide
from openmm import app, unit

from openmmfalcon import FalconError, FalconSampler, TorsionBias
from openmmfalcon.bias import density, fitting, forces
from openmmfalcon.energy.contexts import make_context
from openmmfalcon.molecule.geometry import dihedral
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot

NODES = np.linspace(-math.pi, math.pi, density.NODES, endpoint=False)
FINE = np.linspace(-math.pi, math.pi, 7200, endpoint=False)


def steep_energy(phi):
    """The torsion energy of the `steep` chain, whose barriers are 20 kT."""
    return 25 * (1 + np.cos(3 * phi)) + 3 * (1 + np.cos(phi - 1))


@pytest.fixture(scope="module")
def steep():
    system, _, positions = chain(4, barrier=50, angle_stiffness=500)
    system.getForce(2).addTorsion(0, 1, 2, 3, 1, 1.0, 3.0)
    return system, positions, FalconSampler(system, positions, seed=0, cache=False).train(time_limit=1.5)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("implementation", ["python", "custom"])
def test_energies_and_forces(implementation, dimension, periodic):
    check_force(implementation, dimension, periodic)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_the_torch_module_in_single_precision(dimension):
    rng = np.random.default_rng(0)
    chains = random_chains(1, rng)
    (frame,), atoms = in_a_box(chains, rng)
    module = forces.BiasModule(atoms[TORSIONS[:dimension]], landscape_bias(dimension)._table)
    energy, found = module(torch.tensor(frame).float(), torch.tensor(BOX).float())
    assert energy.dtype == found.dtype == torch.float32
    assert float(energy) == pytest.approx(exact_energies(chains, dimension)[0], abs=2e-3)
    step = 1e-6 * rng.normal(size=frame.shape)
    before, after = (float(module(torch.tensor(frame + each), torch.tensor(BOX))[0]) for each in (-step, step))
    assert (before - after) / 2 == pytest.approx((found.numpy() * step).sum(), rel=1e-3)


def test_what_is_installed_decides_the_implementation(monkeypatch):
    monkeypatch.setattr(forces, "find_spec", lambda name: None)
    assert isinstance(landscape_bias(1).force(), openmm.PythonForce)
    monkeypatch.delattr(openmm, "PythonForce")
    assert isinstance(landscape_bias(1).force(), openmm.CustomCompoundBondForce)
    for implementation, message in (("torch", "conda-forge"), ("python", "8.5")):
        with pytest.raises(FalconError, match=message):
            landscape_bias(1).force(implementation=implementation)


def test_a_barrier_with_no_draws_on_it_is_mostly_filled_and_never_overfilled():
    energy = 12.5 * (1 - np.cos(2 * FINE)) + np.cos(FINE)
    angles = np.random.default_rng(0).choice(FINE, 200_000, p=np.exp(-energy) / np.exp(-energy).sum())
    assert not (abs(np.cos(angles)) < 0.5).any()
    assert 20 < density.fit_profile(angles, np.full(len(angles), 1 / len(angles))).barrier < 26


def test_a_few_clashing_draws_make_neither_a_wall_nor_a_basin():
    rng = np.random.default_rng(0)
    angles = np.concatenate([rng.normal(0, 0.25, 100_000), [1.2, 1.33, 1.45, -1.3, 3.0]])
    weights = np.concatenate([np.ones(100_000), [1e-9, 1e-14, 1e-30, 1e-12, 5]])
    profile = density.fit_profile(angles, weights / weights.sum())
    assert profile.barrier == 0
    near = abs(NODES) < 1.4
    assert (profile.heights[near] < NODES[near] ** 2 / (2 * 0.25**2) + 1.5).all()


@pytest.mark.parametrize("dimension", [2, 3])
def test_the_joint_density_has_the_couplings(dimension):
    def log_p(angles):
        return 2 * np.cos(2 * angles[0]) + 1.5 * np.cos(angles[0] - angles[-1] + 1)

    angles = np.random.default_rng(0).uniform(-math.pi, math.pi, (dimension, 200_000))
    weights = np.exp(log_p(angles))
    exact = np.exp(log_p(np.meshgrid(*[NODES] * dimension, indexing="ij")))
    errors = np.log(density.joint_density(angles, weights / weights.sum()) / exact * exact.mean() * math.tau**dimension)
    assert abs(errors).max() < 0.6
    assert np.sqrt(np.mean(errors**2)) < 0.12


@pytest.mark.parametrize("bias_factor", [2, 10])
def test_barriers_become_lower_by_the_bias_factor(steep, bias_factor):
    bias = steep[2].bias_force(bias_factor=bias_factor).bias
    energy = steep_energy(NODES)
    # The highest of the three passes need not be crossed, so ε leaves some of it.
    assert np.ptp(energy + bias._table - energy / bias_factor) < 1.5 * KT
    assert bias.barriers._value == pytest.approx([np.sort(energy[[8, 24, 40]])[1] - energy.min()], abs=1.5 * KT)


def test_biased_dynamics_crosses_and_reweights_to_the_exact_populations(steep):
    system, positions, sampler = steep
    biased, force = copy.deepcopy(system), sampler.bias_force(implementation="custom")
    biased.addForce(force)
    integrator = openmm.LangevinMiddleIntegrator(300, 2, 0.01)
    integrator.setRandomNumberSeed(1)
    context = openmm.Context(biased, integrator, openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(positions)
    frames = np.empty((10_000, 4, 3))
    for frame in frames:
        integrator.step(100)
        frame[:] = context.getState(getPositions=True).getPositions(asNumpy=True)._value
    weights, phi = force.bias.unbiasing_weights(frames).reshape(20, -1), dihedral(frames, range(4)).reshape(20, -1)
    for well in (-math.pi / 3, math.pi / 3, math.pi):
        expected = np.average(np.cos(FINE - well) > 0.5, weights=np.exp(-steep_energy(FINE) / KT))
        residuals = (weights * ((np.cos(phi - well) > 0.5) - expected)).sum(1)
        error = residuals.std(ddof=1) * math.sqrt(20)
        assert error < 0.04
        assert abs(residuals.sum()) < 4 * error


def test_the_dipeptides_slowest_torsions_are_phi_and_psi(dipeptide_sampler):
    topology = peptide("ACE ALA NME")[1]
    index = {atom.name: atom.index for atom in topology.atoms() if atom.residue.name == "ALA"}
    bias = dipeptide_sampler.bias_force(draws=50_000).bias
    assert [set(each[1:3]) for each in bias.torsions] == [{index["N"], index["CA"]}, {index["CA"], index["C"]}]


@pytest.mark.parametrize(("smiles", "axes"), [("CCCC", [(1, 2)]), ("CC(=O)OC", [(1, 3)]), ("CCC#CCC", [(1, 4)])])
def test_rotors_are_not_candidates(smiles, axes):
    system, _, positions = generic(smiles)
    assert [each[1:3] for each in fitting._candidates(perceive(Snapshot(system, positions)))] == axes


def test_a_ring_gets_one_torsion_at_most():
    system, _, positions = generic("C1CCCCC1CC2CCCC2")
    molecule = perceive(Snapshot(system, positions))
    chosen = fitting._slowest({each: 20.0 - each[1] for each in fitting._candidates(molecule)}, molecule)
    assert [molecule.chemistry.graph.ring_size(*each[1:3]) for each in chosen] == [6, 0, 0]
    assert len(fitting._named([(0, 1), (7, 8)], molecule)) == 2
    with pytest.raises(FalconError, match="one ring"):
        fitting._named([(0, 1), (2, 3)], molecule)


def test_bad_arguments_are_refused_before_any_training(monkeypatch):
    monkeypatch.setattr(FalconSampler, "sample", None)
    system, topology, positions = peptide("ACE ALA NME")
    sampler = FalconSampler(system, positions, topology=topology)
    for arguments, message in [
        ({"torsions": ("ACE1:C", "ALA2:N")}, "is held"),
        ({"torsions": []}, "1 to 3 torsions"),
        ({"torsions": [("ALA2:CA", f"ALA2:{n}") for n in ("N", "C", "CB")] + [("ACE1:CH3", "ACE1:C")]}, "not 4"),
        ({"torsions": [(0, 21)]}, "not bonded"),
        ({"bias_factor": 1}, "above 1"),
        ({"bias_factor": math.nan}, "above 1"),
        ({"draws": 10}, "draws must be"),
        ({"atoms": -1}, "0 or more"),
        ({"atoms": [0, 1]}, "all 22"),
        ({"atoms": [0] * 22}, "twice"),
        ({"atoms": 1, "topology": topology}, "elements and bonds"),
        ({"topology": generic("butane")[1]}, "does not hold"),
        ({"periodic": "yes"}, "periodic must be"),
        ({"implementation": "cuda"}, "implementation must be"),
    ]:
        with pytest.raises(FalconError, match=message):
            sampler.bias_force(**arguments)
    with pytest.raises(FalconError, match="needs no bias"):
        FalconSampler(generic("ethane")[0]).bias_force()


def test_the_molecule_is_found_in_a_box(butane, butane_model):
    system, topology, positions = butane
    _, other, other_positions = generic("CC(C)C")
    modeller = app.Modeller(other, other_positions * unit.nanometer)
    modeller.add(topology, positions * unit.nanometer)
    modeller.topology.setPeriodicBoxVectors(BOX)
    force = FalconSampler(system, positions, model=butane_model).bias_force(topology=modeller.topology, draws=20_000)
    assert force.bias.torsions == [(14, 15, 16, 17)]
    assert force.usesPeriodicBoundaryConditions()
    assert not force.bias.force().usesPeriodicBoundaryConditions()
    modeller.add(topology, positions * unit.nanometer)
    with pytest.raises(FalconError, match=r"2 copies.*\[14, 28\]"):
        force.bias.force(topology=modeller.topology)
    assert force.bias.force(topology=modeller.topology, atoms=28).bias.torsions == [(28, 29, 30, 31)]


def test_weights_from_every_form_of_frames(tmp_path):
    rng = np.random.default_rng(0)
    chains = random_chains(6, rng)
    frames, atoms = in_a_box(chains, rng)
    landscape_bias(3).force(atoms=atoms, periodic=True).bias.save(tmp_path / "bias.json")
    bias = TorsionBias.load(tmp_path / "bias.json")
    trajectory = mdtraj.Trajectory(frames, None)
    trajectory.unitcell_vectors = np.tile(BOX, (6, 1, 1))
    expected = np.exp(exact_energies(chains, 3) / KT)
    for arguments in [
        (trajectory,),
        (frames, BOX),
        (unit.Quantity(10 * frames, unit.angstrom), unit.Quantity(10 * trajectory.unitcell_vectors, unit.angstrom)),
        ([[openmm.Vec3(*each) for each in frame] * unit.nanometer for frame in frames], BOX.tolist()),
        (frames[:, np.sort(atoms)], BOX),
    ]:
        assert bias.unbiasing_weights(*arguments) == pytest.approx(expected / expected.sum(), rel=2e-3)
    assert bias.unbiasing_weights(trajectory, temperature=600) == pytest.approx(
        expected**0.5 / (expected**0.5).sum(), rel=2e-3
    )
    assert bias.unbiasing_weights(frames[0], BOX) == [1]


def test_a_placeholder_box_is_not_periodic():
    chains, bias = random_chains(3, np.random.default_rng(0)), landscape_bias(2)
    assert bias.energies(chains, 0.1 * np.eye(3))._value == pytest.approx(exact_energies(chains, 2), abs=1e-3)
    topology = generic("CCCCCCC")[1]
    topology.setUnitCellDimensions([0.1, 0.1, 0.1])
    assert not bias.force(topology=topology).usesPeriodicBoundaryConditions()


def test_wrong_frames_and_files_are_refused(tmp_path):
    rng = np.random.default_rng(0)
    chains, bias = random_chains(3, rng), landscape_bias(2)
    for arguments, message in [
        ((10 * chains,), "in nm"),
        ((chains + rng.integers(2, size=chains.shape) @ BOX,), "box_vectors"),
        ((chains[:, 1:],), f"molecule's {BEADS}"),
        ((chains[:0],), "shape"),
        ((chains * np.nan,), "NaN"),
        ((chains, np.zeros((3, 3))), "volume"),
        (("frames.dcd",), "mdtraj.load"),
    ]:
        with pytest.raises(FalconError, match=message):
            bias.unbiasing_weights(*arguments)
    with pytest.raises(FalconError, match="Cannot write"):
        bias.save(tmp_path / "missing" / "bias.json")
    for text in ("", "[]", '{"format": "openmmfalcon-bias 2"}'):
        (tmp_path / "bias.json").write_text(text)
        with pytest.raises(FalconError, match="Cannot read"):
            TorsionBias.load(tmp_path / "bias.json")


def test_a_simulation_that_blows_up_says_so():
    system = chain(BEADS)[0]
    system.addForce(landscape_bias(1).force(implementation="python"))
    context = make_context(system, {})
    context.setPositions(np.full((BEADS, 3), np.nan))
    with pytest.raises(openmm.OpenMMException, match="blown up"):
        context.getState(getForces=True)


def test_the_example(run_example):
    output = run_example("biased_dynamics.py", 0.2)
    assert "(4, 6, 8, 14)" in output
    # The structure starts at φ = 56°, and has no time to leave.
    assert re.search(r"with the bias undone: +1\.000", output)
