"""The scorer's division of labour with the Context, and the public BatchedEnergy."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openmm
import pytest
import torch
from molecules import peptide
from openmm import app, unit
from test_energy_forces import context_of, lattice, make_nonbonded, reference, system_of, with_sites

from openmmfalcon.batched_energy import BatchedEnergy
from openmmfalcon.energy import bonded, lowering
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.errors import FalconError

KJ = unit.kilojoule_per_mole


@pytest.fixture(scope="module")
def dipeptide():
    system, _, start = peptide("ACE ALA NME")
    return system, start + np.random.default_rng(0).normal(0, 0.004, (300, *start.shape))


def assert_scores_match(scorer, system, positions, tolerance=0.01, **options):
    energies, forces = reference(system, positions)
    found = scorer.energies_and_forces(torch.as_tensor(positions), **options)
    np.testing.assert_allclose(found[0], energies, rtol=0, atol=tolerance)
    np.testing.assert_allclose(found[1], forces, rtol=1e-4, atol=0.1)
    np.testing.assert_allclose(scorer.energies(torch.as_tensor(positions), **options), energies, rtol=0, atol=tolerance)


def corrupt_bond_kernel(monkeypatch, energy):
    def wrong(force, scope):
        bonded.listed(force, scope, kind="Bond", energy=energy, names=["r0", "k"])

    monkeypatch.setitem(lowering._WRITERS, openmm.HarmonicBondForce, wrong)


def spring(state):
    x = state.getPositions(asNumpy=True).value_in_unit(unit.nanometer)
    return 0.5 * np.sum((x - x.mean(0)) ** 2), x.mean(0) - x


def learned(state):
    x = torch.tensor(state.getPositions(asNumpy=True).value_in_unit(unit.nanometer), requires_grad=True)
    energy = x.square().sum()
    return energy.item(), -torch.autograd.grad(energy, x)[0].numpy()


def failing(state):
    raise ValueError("no model was loaded")


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (("amber99sbildn.xml", "amber99_obc.xml"), {}),
        (
            ("amber14-all.xml", "implicit/obc1.xml"),
            {"nonbondedMethod": app.CutoffNonPeriodic, "nonbondedCutoff": 2 * unit.nanometer},
        ),
        (("amber14-all.xml", "implicit/gbn2.xml"), {"constraints": app.HBonds}),
    ],
)
def test_force_fields_are_vectorised_and_accurate(files, options):
    system, _, start = peptide("ACE ALA SER NME", files, **options)
    scorer = Scorer(system, positions=start)
    assert scorer.vectorised
    assert scorer.context_seconds == 0
    assert_scores_match(scorer, system, start + np.random.default_rng(0).normal(0, 0.004, (8, *start.shape)))


def test_a_distant_molecule_loses_no_accuracy(dipeptide):
    system, positions = dipeptide
    scorer = Scorer(system)
    assert_scores_match(scorer, system, positions[:5] + 1e4)
    assert scorer.vectorised


@pytest.mark.parametrize("mode", ["auto", "context"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_do_not_depend_on_batch_or_threads(dipeptide, mode, dtype):
    system, positions = dipeptide
    scorer = Scorer(system, mode=mode)
    batch = torch.tensor(positions, dtype=dtype)
    energies, forces = scorer.energies_and_forces(batch, threads=1)
    assert (energies.dtype, forces.dtype, scorer.vectorised) == (torch.float64, dtype, mode == "auto")
    for rows in (slice(0), slice(1), slice(3, 132), slice(None, None, 2)):
        torch.testing.assert_close(scorer.energies_and_forces(batch[rows], threads=3), (energies[rows], forces[rows]))
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda part: scorer.energies_and_forces(part, threads=1)[0], batch.split(20)))
    torch.testing.assert_close(torch.cat(parts), energies)


def test_a_batch_too_long_for_one_native_call(dipeptide, monkeypatch):
    system, positions = dipeptide
    scorer = Scorer(system)
    batch = torch.tensor(positions).repeat(4, 1, 1)
    whole = scorer.energies_and_forces(batch, threads=1)
    monkeypatch.setattr("openmmfalcon.energy.kernels._PAIRS_PER_CALL", 1)
    torch.testing.assert_close(scorer.energies_and_forces(batch, threads=1), whole, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["auto", "context"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_coordinates_that_are_not_finite_give_nan(mode, bad):
    system = system_of(make_nonbonded(np.random.default_rng(0), openmm.NonbondedForce.CutoffNonPeriodic))
    positions = torch.tensor(lattice(3))
    positions[0, 11, 2] = bad
    scorer = Scorer(system, mode=mode)
    for batch in (positions[:1], positions):
        energies, forces = scorer.energies_and_forces(batch)
        assert energies[0].isnan() and forces[0].isnan().all()
        assert energies[1:].isfinite().all() and forces[1:].isfinite().all()
    assert scorer.vectorised == (mode == "auto")


def test_the_context_redoes_an_overflow(dipeptide):
    system, positions = dipeptide
    scorer = Scorer(system, positions=positions[0])
    clashing = torch.tensor(positions[:2])
    clashing[1, -1] = clashing[1, 0] + 1e-5
    assert not scorer.energies(clashing, exact=False)[1].isfinite()
    energies = scorer.energies(clashing)
    np.testing.assert_allclose(energies[1], reference(system, clashing)[0][1], rtol=1e-12)
    assert scorer.audit(clashing, energies)


@pytest.mark.parametrize("scale", [0, 1e-3, 0.03, 0.3, 3, 1e3, 1e9, 1e30])
def test_garbage_condemns_no_kernel(dipeptide, scale):
    system, positions = dipeptide
    scorer = Scorer(system)
    garbage = torch.tensor(np.random.default_rng(0).normal(0, scale, (16, 22, 3)))
    assert scorer.audit(garbage, scorer.energies(garbage))
    assert_scores_match(scorer, system, positions[:3])
    assert scorer.vectorised


def test_garbage_lets_no_wrong_kernel_pass(dipeptide, monkeypatch):
    system, positions = dipeptide
    corrupt_bond_kernel(monkeypatch, "k/2*(r - r0)^2 + 0.002")
    scorer = Scorer(system, positions=np.zeros((22, 3)))
    scorer.energies(torch.zeros(4, 22, 3))
    assert_scores_match(scorer, system, positions[:3])
    assert not scorer.vectorised


@pytest.mark.parametrize("energy", ["k/2.02*(r - r0)^2", "sqrt(-r)", "k/2*(r - r0)^2 + 1e-4*sin(1e6*r)"])
def test_only_the_wrong_kernel_is_demoted_even_from_a_minimum(monkeypatch, energy):
    system, _, start = peptide("ACE ALA NME")
    corrupt_bond_kernel(monkeypatch, energy)
    scorer = Scorer(system, positions=start)
    assert scorer.describe().endswith("platform for HarmonicBondForce (its kernel disagreed)")
    assert scorer.context_seconds > 0
    assert_scores_match(scorer, system, 1.01 * start[None])


def test_the_audit_finds_a_kernel_that_is_wrong_only_far_from_the_start(dipeptide, monkeypatch):
    system, positions = dipeptide
    corrupt_bond_kernel(monkeypatch, "k/2*(r - r0)^2 + step(r - 0.175)")
    scorer = Scorer(system, positions=positions[0])
    stretched = torch.tensor(1.2 * positions[:40])
    stale = scorer.energies(stretched)
    assert scorer.vectorised
    assert not scorer.audit(stretched, stale)
    assert not scorer.audit(stretched, stale)
    assert scorer.audit(stretched, scorer.energies(stretched))

    public = BatchedEnergy(system)
    public.energies(positions)
    np.testing.assert_allclose(public.energies(stretched) / KJ, reference(system, stretched)[0], rtol=0, atol=0.01)


@pytest.mark.parametrize("mode", ["auto", "context"])
def test_a_pickled_scorer_keeps_its_parameters_and_its_demotions(monkeypatch, mode):
    system, _, start = peptide("ACE ALA NME")
    system = system.__copy__()
    scaled = openmm.CustomBondForce("g*r")
    scaled.addGlobalParameter("g", 1.0)
    scaled.addBond(0, 7)
    system.addForce(scaled)
    with monkeypatch.context() as patch:
        corrupt_bond_kernel(patch, "k/2.02*(r - r0)^2")
        scorer = Scorer(system, parameters={"g": 5.0}, positions=start, mode=mode)
    copy = pickle.loads(pickle.dumps(scorer))
    assert ("HarmonicBondForce (its kernel disagreed)" in copy.describe()) == (mode == "auto")
    scaled.setGlobalParameterDefaultValue(0, 5.0)
    assert_scores_match(copy, system, 1.01 * start[None])


def test_a_force_that_needs_double_precision_goes_to_the_context():
    force = openmm.CustomBondForce("1e7 + r")
    force.addBond(0, 1)
    system = system_of(force)
    assert not Scorer(system, positions=lattice()[0]).vectorised


def test_forces_without_kernels_run_beside_those_with(dipeptide):
    system, positions = dipeptide
    system = system.__copy__()
    system.addForce(openmm.RMSDForce(positions[-1]))
    system.addForce(openmm.AndersenThermostat(300, 1))
    scorer = Scorer(system, positions=positions[0])
    assert scorer.describe().startswith("vector kernels") and scorer.describe().endswith("for RMSDForce")
    assert_scores_match(scorer, system, positions[:5], threads=2)


@pytest.mark.skipif(not hasattr(openmm, "PythonForce"), reason="PythonForce came with OpenMM 8.5")
def test_python_forces_are_scored_from_any_thread_and_their_errors_reported():
    system = system_of(make_nonbonded(np.random.default_rng(0)), openmm.PythonForce(spring))
    scorer = Scorer(system)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: assert_scores_match(scorer, system, lattice(seed=seed), threads=2), range(3)))
    with pytest.raises(FalconError, match="no model was loaded"):
        Scorer(system_of(openmm.PythonForce(failing)), positions=lattice()[0])


@pytest.mark.skipif(not hasattr(openmm, "PythonForce"), reason="PythonForce came with OpenMM 8.5")
@pytest.mark.parametrize("switched_off", [torch.no_grad, torch.inference_mode])
def test_a_force_may_use_autograd_where_the_caller_does_not(switched_off):
    positions = torch.tensor(lattice())
    with switched_off():
        _, forces = Scorer(system_of(openmm.PythonForce(learned))).energies_and_forces(positions)
    torch.testing.assert_close(forces, -2 * positions)


@pytest.mark.parametrize("mode", ["auto", "context"])
def test_virtual_sites_are_placed_whatever_their_rows_hold(mode):
    system, sites = with_sites(system_of(make_nonbonded(np.random.default_rng(1))))
    positions = lattice(spacing=0.6)
    energies, forces = reference(system, positions)
    positions[:, sites] = np.nan
    with torch.inference_mode():
        scorer = Scorer(system, mode=mode)
        found = scorer.energies_and_forces(torch.tensor(positions))
    assert scorer.vectorised == (mode == "auto")
    np.testing.assert_allclose(found[0], energies, rtol=1e-4, atol=0.01)
    np.testing.assert_allclose(found[1], forces, rtol=1e-3, atol=0.1)


@pytest.mark.skipif(not hasattr(openmm, "SymmetrySite"), reason="this OpenMM has no SymmetrySite")
def test_a_site_that_only_openmm_can_place_sends_everything_to_the_context():
    system = system_of(make_nonbonded(np.random.default_rng(0)))
    system.setParticleMass(11, 0)
    system.setVirtualSite(11, openmm.SymmetrySite(0, *np.eye(3), openmm.Vec3(-0.4, 0, 0), False))
    scorer = Scorer(system)
    assert not scorer.vectorised
    assert_scores_match(scorer, system, lattice())


@pytest.mark.parametrize(("expression", "particle"), [("r", 99), ("sin(r, r)", 1), ("r + nowhere", 1), ("(r", 1)])
def test_a_malformed_force_is_refused(expression, particle):
    force = openmm.CustomBondForce(expression)
    force.addBond(0, particle)
    with pytest.raises(FalconError, match="OpenMM cannot make a Context"):
        BatchedEnergy(system_of(force))


def test_batched_energy_takes_any_array_and_returns_quantities(dipeptide):
    system, positions = dipeptide
    positions = positions[:3]
    energies, forces = reference(system, positions)
    batched = BatchedEnergy(system)
    as_vectors = [[openmm.Vec3(*atom) for atom in frame] * unit.nanometer for frame in positions]
    tracked = torch.tensor(positions, requires_grad=True)
    for given in (positions, np.asfortranarray(positions), 10 * positions * unit.angstrom, as_vectors, tracked):
        np.testing.assert_allclose(batched.energies(given).value_in_unit(KJ), energies, rtol=0, atol=0.01)
        np.testing.assert_allclose(batched.forces(given).value_in_unit(KJ / unit.nanometer), forces, rtol=0, atol=0.1)
    assert len(batched.energies(positions[:0])) == 0


def test_batched_energy_refuses_bad_input(dipeptide):
    system, positions = dipeptide
    batched = BatchedEnergy(system)
    for given in (positions[0], positions[:, 1:], positions * unit.second, "frames.dcd", None):
        with pytest.raises(FalconError, match="ositions must"):
            batched.energies(given)
    for source, options in (
        ("system.xml", {}),
        (openmm.System(), {}),
        (system, {"threads": 0}),
        (system, {"energy": 1}),
    ):
        with pytest.raises(FalconError):
            BatchedEnergy(source, **options)


@pytest.mark.parametrize("energy", ["auto", "context"])
def test_a_context_supplies_its_parameters_and_box_and_comes_back_unchanged(energy):
    scaled = openmm.CustomBondForce("g*r")
    scaled.addGlobalParameter("g", 1.0)
    scaled.addBond(0, 7)
    periodic = make_nonbonded(np.random.default_rng(0), openmm.NonbondedForce.CutoffPeriodic)
    system = system_of(scaled, periodic, openmm.MonteCarloBarostat(1, 300))
    context = context_of(system)
    context.setParameter("g", 5.0)
    context.setPeriodicBoxVectors(*(1.3 * np.eye(3)))
    context.setPositions(lattice()[0])
    before = openmm.XmlSerializer.serialize(system), context.createCheckpoint()

    batched = BatchedEnergy(context, energy=energy)
    found = batched.energies(lattice())[0]
    assert (openmm.XmlSerializer.serialize(system), context.createCheckpoint()) == before
    assert found / KJ == pytest.approx(context.getState(getEnergy=True).getPotentialEnergy() / KJ, abs=0.01)
    context.setParameter("g", 6.0)
    with pytest.raises(FalconError, match="changed"):
        batched.energies(lattice())
    context.setParameter("g", 5.0)
    context.setPeriodicBoxVectors(*(1.4 * np.eye(3)))
    with pytest.raises(FalconError, match="box has changed"):
        batched.energies(lattice())


def test_a_lone_clash_whose_forces_overflow_is_scored_once(dipeptide, monkeypatch):
    """The Context redoes it, and its energy then differs from the one that the kernels give without forces."""
    system, positions = dipeptide
    batched, audit = BatchedEnergy(system), Scorer.audit
    batched.energies(positions)
    audits = []

    def counted(*arguments):
        audits.append(arguments)
        assert len(audits) == 1
        return audit(*arguments)

    monkeypatch.setattr(Scorer, "audit", counted)
    for gap in np.geomspace(1e-4, 1e-3, 12):
        clashing = positions[:1].copy()
        clashing[0, -1] = clashing[0, 0] + gap
        audits.clear()
        expected = reference(system, clashing)[1]
        np.testing.assert_allclose(batched.forces(clashing)._value, expected, atol=0.02 * np.abs(expected).max())
