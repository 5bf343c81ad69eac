"""The paper's measures, and the reference that they are taken against."""

import math

import mdtraj
import numpy as np
import openmm
import pytest
from alanines import Peptide
from case_files import Case
from filelock import FileLock
from molecules import peptide
from openmm import app
from paper_metrics import Sample, clipped_ess_fraction, energy_w2, torus_w2
from paper_table import Mean, judge
from reference import GAS_CONSTANT
from reference_chain import Backbone, Chain
from reference_molecule import dihedrals
from reference_peptide import Reference, extend, inefficiency
from scipy import integrate, optimize, signal

KT = 300 * GAS_CONSTANT
TILT = 4.0  # kJ/mol


def assignment_distance(costs):
    return math.sqrt(costs[optimize.linear_sum_assignment(costs)].mean())


@pytest.mark.parametrize(
    ("n", "angles", "distinct"), [(1, 2, 1), (21, 1, 21), (400, 2, 400), (403, 10, 60), (90, 4, 1)]
)
def test_torus_w2_equals_the_best_assignment(n, angles, distinct):
    random = np.random.default_rng(n)
    a = random.normal(3, 2, (distinct, angles))[random.integers(distinct, size=n)]
    b = random.normal(-3, 0.5, (n, angles)) + random.integers(2, size=(n, 1))
    expected = assignment_distance((np.angle(np.exp(1j * (a[:, None] - b))) ** 2).sum(-1))
    assert torus_w2(a, b) == pytest.approx(expected, rel=1e-6)
    assert torus_w2(b, a) == pytest.approx(expected, rel=1e-6)
    assert torus_w2(a, random.permutation(a)) == 0


def test_torus_w2_of_a_narrow_cloud_is_its_shift_across_the_seam():
    cloud = np.random.default_rng(0).normal(0, 0.05, (200, 2))
    assert torus_w2(cloud + np.array([3.0, 0.2]), cloud - np.array([3.0, 0.2])) == pytest.approx(
        math.hypot(2 * math.pi - 6, 0.4), rel=1e-5
    )


def test_energy_w2_equals_the_best_assignment():
    a, b = np.random.default_rng(0).gamma([[2], [5]], size=(2, 200))
    assert energy_w2(a, b) == pytest.approx(assignment_distance((a[:, None] - b) ** 2))


def test_the_clipped_ess_deletes_two_draws_in_a_thousand():
    weights = np.ones(1000)
    weights[[5, 700]] = 1e6, -1e5
    assert clipped_ess_fraction(weights) == pytest.approx(1)
    weights[9] = 3
    assert clipped_ess_fraction(weights) == pytest.approx(1000**2 / (997 + 9) / 998)
    assert clipped_ess_fraction(np.array([1.0, 3.0])) == pytest.approx(0.8)


def test_a_measure_passes_by_the_best_published_figure_or_by_its_floor():
    found = Mean(0.30, 0.03)
    assert "beats" in judge(found, [0.31, 0.9], None)
    assert "beats" in judge(found, [0.1, 0.29], None, higher_is_better=True)
    assert "floor" in judge(found, [0.29, 0.9], Mean(0.16, 0.04))
    assert judge(found, [0.29, 0.9], Mean(0.14, 0.04)) is None
    assert judge(found, [0.1, 0.31], None, higher_is_better=True) is None
    assert judge(found, [], None) is None


@pytest.mark.parametrize("sequence", ["ACE ALA ALA NME", "ALA ALA ALA"])
def test_the_torus_holds_every_phi_and_psi(sequence):
    _, topology, positions = peptide(sequence)
    frames = positions + np.random.default_rng(0).normal(0, 0.02, (3, *positions.shape))
    trajectory = mdtraj.Trajectory(frames, mdtraj.Topology.from_openmm(topology))
    expected = np.hstack([mdtraj.compute_phi(trajectory)[1], mdtraj.compute_psi(trajectory)[1]])
    found = Sample.of(Backbone(topology), frames, np.zeros(3)).radians
    np.testing.assert_allclose(np.sort(found), np.sort(expected), atol=1e-4)


def test_the_inefficiency_of_an_autoregression():
    series = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal(200_000))
    assert inefficiency(series) == pytest.approx((1 + 0.8) / (1 - 0.8), rel=0.1)


@pytest.fixture(scope="module")
def separable_run():
    """A dipeptide whose bond lengths and φ are independent of all else, run on a stand-in with another energy."""
    system, topology, positions = peptide("ACE ALA NME")
    for index, force in reversed(list(enumerate(system.getForces()))):
        if not isinstance(force, openmm.HarmonicBondForce | openmm.HarmonicAngleForce):
            system.removeForce(index)
    backbone, torsions, solvent = Backbone(topology), openmm.PeriodicTorsionForce(), openmm.CustomGBForce()
    torsions.addTorsion(*backbone.quads[0].tolist(), 1, math.pi / 2, TILT)
    # It adds no energy, but the stand-in takes it for a real solvent.
    for name in ("charge", "or", "sr"):
        solvent.addPerParticleParameter(name)
    solvent.addComputedValue("I", "0", solvent.ParticlePair)
    for atom in topology.atoms():
        solvent.addParticle([0.18 * (atom.name == "O"), 0.14, 0.11])
    system.addForce(torsions)
    system.addForce(solvent)
    chain, frames, energies = Chain(system, topology, positions, 300, seed=0), [], []
    for index in range(2200):
        chain.advance()
        frames.append(chain.positions)
        energies.append(chain.energy)
        if index == 199:
            chain.adapt(np.array(frames), np.array(energies))
    return system, Reference(backbone, np.array(frames[200:]), np.array(energies[200:]), 0.0)


def test_the_chain_gives_an_exact_basin(separable_run):
    _, reference = separable_run
    inside, outside = (
        integrate.quad(lambda phi: math.exp(-TILT * math.sin(phi) / KT), *np.radians(degrees))[0]
        for degrees in ((0, 132), (132, 360))
    )
    (value,), (error,) = reference.basin_free_energies()
    assert abs(value - math.log(outside / inside)) < 4 * error < 0.35

    rows = reference.pick(500, np.random.default_rng(0))
    expected = inside / (inside + outside)
    assert len(set(rows)) == 500
    assert abs(reference.states()[0].holds(reference.frames[rows]).mean() - expected) < 4 * math.sqrt(expected / 500)
    assert reference.convergence()[1]


def test_the_chain_gives_each_bond_half_a_kt(separable_run):
    system, reference = separable_run
    (bonds,) = (force for force in system.getForces() if isinstance(force, openmm.HarmonicBondForce))
    energies = np.zeros(len(reference.frames))
    for i, j, length, stiffness in map(bonds.getBondParameters, range(bonds.getNumBonds())):
        stretch = np.linalg.norm(reference.frames[:, i] - reference.frames[:, j], axis=1) - length._value
        energies += stiffness._value / 2 * stretch**2
    found = reference.average(energies / KT / bonds.getNumBonds())
    assert abs(found.value - 0.5) < 4 * found.error < 0.04


def test_a_floor_compares_disjoint_frames(separable_run):
    _, reference = separable_run
    one, other = reference.pick_apart(200, np.random.default_rng(0))
    assert len({*one, *other}) == 400
    with pytest.raises(SystemExit, match="too short"):
        reference.pick(len(reference.frames), np.random.default_rng(0))


def test_a_run_that_stays_in_one_basin_has_not_converged(separable_run):
    _, reference = separable_run
    rows = np.argsort(dihedrals(reference.frames, reference.backbone.quads)[:, 0])
    assert not Reference(reference.backbone, reference.frames[rows], reference.energies, 0.0).convergence()[1]


def test_a_stored_run_is_extended_by_one_process_and_for_one_system(tmp_path):
    dipeptide = Peptide.named("ace_ala_nme")
    with pytest.raises(SystemExit, match="more time"):
        dipeptide.reference(tmp_path, 1e-9)
    first = (tmp_path / "part-00000.npz").read_bytes()
    case, seconds = Case(tmp_path, 300), float(np.load(tmp_path / "part-00000.npz")["seconds"])
    extend(case, seconds)
    with FileLock(tmp_path / "running.lock"):
        extend(case, 1000)
    assert len(list(tmp_path.glob("part-*"))) == 1
    extend(case, seconds + 1e-9)
    assert (tmp_path / "part-00000.npz").read_bytes() == first
    assert (tmp_path / "part-00001.npz").exists()

    constrained = dipeptide._replace(system=peptide("ACE ALA NME", constraints=app.HBonds)[0])
    with pytest.raises(SystemExit, match="another System"):
        constrained.reference(tmp_path)
