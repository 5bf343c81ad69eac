import copy
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import openmm
import pytest
from exact import KT, angle_integral, assert_agrees, bond_integral, degrees
from funnels import beads, exact
from molecules import chain, generic
from openmm import app, unit
from scipy.integrate import quad
from synthetic_ensembles import ensemble_of, folded, noisy, populations

from openmmfalcon import Ensemble, FalconError, FalconSampler, UnreliableEstimateError
from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.ensemble_file import _CONTAINER
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.inference.thinning import thin
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.provenance import Provenance

SMALL = 1024
needs_python_force = pytest.mark.skipif(not hasattr(openmm, "PythonForce"), reason="OpenMM has no PythonForce")


def in_funnel(ensemble):
    return abs(degrees(ensemble, [0, 1, 2, 3])) < 90


def context_of(system, integrator=None):
    return openmm.Context(
        system, integrator or openmm.VerletIntegrator(0.001), openmm.Platform.getPlatform("Reference")
    )


class Costly:
    """A stand-in for a machine-learned potential, which counts its calls."""

    calls = 0

    def __init__(self, **parameters):
        self.parameters = parameters

    def __call__(self, state):
        Costly.calls += 1
        context = CONTEXTS.get(key := repr(self.parameters)) or context_of(beads(**self.parameters)[0])
        CONTEXTS[key] = context
        context.setPositions(state.getPositions(asNumpy=True))
        result = context.getState(getEnergy=True, getForces=True)
        return result.getPotentialEnergy()._value, result.getForces(asNumpy=True)._value

    def system(self):
        system = openmm.System()
        for _ in range(5):
            system.addParticle(50.0)
        system.addForce(openmm.PythonForce(self))
        Costly.calls = 0
        return system


CONTEXTS = {}


@pytest.fixture(scope="module")
def sampler():
    return FalconSampler(*beads(), seed=0, cache=False).train()


@pytest.fixture
def ensemble(sampler, tmp_path):
    """It has been through a file, so its picks do not depend on the order of the tests."""
    sampler.sample(20_000).save(tmp_path / "beads")
    return Ensemble.load(tmp_path / "beads", seed=0)


def test_a_near_target_takes_new_weights(sampler, ensemble, tmp_path):
    context = context_of(beads()[0])
    context.setParameter("wall", 14.5)
    new = ensemble.reweight(context)
    assert new.diagnostics.reweighted == "directly"
    assert np.shares_memory(new.positions._value, ensemble.positions._value)
    assert_agrees(new.free_energy(), exact(wall=14.5)[0], 0.02)
    change = exact(wall=14.5)[0] - exact()[0]
    assert_agrees(new.free_energy_change(), change, 0.002)
    context.setPositions(new.positions[7])
    assert new.potential_energies[7]._value == pytest.approx(
        context.getState(getEnergy=True).getPotentialEnergy()._value, abs=1e-3
    )

    new.save(tmp_path / "new")
    pooled = Ensemble.merge([Ensemble.load(tmp_path / "new"), sampler.sample(5000).reweight(context)])
    assert_agrees(pooled.free_energy_change(), change, 0.002)
    with pytest.raises(FalconError, match="share draws"):
        Ensemble.merge([new, pooled])
    # The System and its parameters travel with the draws.
    assert_agrees(pooled.reweight(temperature=290).free_energy(), exact(KT * 29 / 30, wall=14.5)[0], 0.02)


def test_temperatures_come_from_the_argument_or_the_thermostat(sampler, ensemble):
    for warm in (
        ensemble.reweight(temperature=330 * unit.kelvin),
        ensemble.reweight(context_of(beads()[0], openmm.LangevinMiddleIntegrator(330, 1, 0.001))),
    ):
        assert warm.temperature == 330 * unit.kelvin
        assert_agrees(warm.free_energy(), exact(1.1 * KT)[0], 0.03)
        assert_agrees(warm.free_energy_change(reduced=True), exact(1.1 * KT)[0] / (1.1 * KT) - exact()[0] / KT, 0.005)
    with pytest.raises(FalconError, match="reduced=True"):
        warm.free_energy_change()
    assert warm.reweight(context_of(beads()[0])).temperature == 330 * unit.kelvin
    back = warm.reweight(temperature=300)
    np.testing.assert_allclose(back.weights, ensemble.weights)
    assert len(Ensemble.merge([back, sampler.sample(10)])) == len(ensemble) + 10


def test_a_far_target_is_bridged(ensemble):
    hot = ensemble.reweight(beads(stiffness=2e4)[0], temperature=900, bridge_size=SMALL)
    assert "bridge" in hot.diagnostics.reweighted
    assert len(hot) == SMALL
    assert_agrees(hot.free_energy(), exact(3 * KT, 2e4)[0], 0.15 * 3 * KT)
    assert_agrees(hot.average(in_funnel(hot)), exact(3 * KT, 2e4)[1], 0.03)


def test_a_basin_that_was_never_drawn_is_found(ensemble):
    # The model proposes every torsion now and then. Without those few draws, nothing hints at the funnel.
    ensemble = ensemble._subset(np.flatnonzero(~in_funnel(ensemble) & (abs(degrees(ensemble, [1, 2, 3, 4])) > 90)))
    free_energy, population = exact(depth=66)
    assert 0.3 < population < 0.8
    with pytest.raises(UnreliableEstimateError, match="all but miss"):
        ensemble.reweight(beads(depth=66)[0], refine=False)
    new = ensemble.reweight(beads(depth=66)[0], bridge_size=SMALL)
    assert_agrees(new.free_energy_change(), free_energy - exact()[0], 0.3)
    assert_agrees(new.average(in_funnel(new)), population, 0.06)


def test_a_funnel_too_narrow_for_the_bridge_is_not_passed_over(ensemble):
    narrow = {"depth": 80, "sharpness": 30}
    assert exact(**narrow)[1] > 0.5
    try:
        new = ensemble.reweight(beads(**narrow)[0], bridge_size=256)
    except UnreliableEstimateError as refusal:
        assert "FalconSampler" in str(refusal)
    else:
        assert_agrees(new.free_energy(), exact(**narrow)[0], 2.0)


@needs_python_force
def test_a_costly_system_keeps_to_its_budget(ensemble):
    new = ensemble.reweight(Costly(wall=12, stiffness=5.5e4).system(), max_energy_calls=1500)
    assert 1200 < Costly.calls <= 1500
    assert_agrees(new.free_energy_change(), exact(wall=12, stiffness=5.5e4)[0] - exact()[0], 0.04)
    with pytest.raises(UnreliableEstimateError, match=r"all but miss.*max_energy_calls"):
        ensemble.reweight(Costly(depth=66).system(), max_energy_calls=1500)
    assert Costly.calls <= 1500


@pytest.mark.parametrize("refine", [False, True])
def test_energies_that_are_never_confirmed_are_refused_and_not_made_for_ever(ensemble, monkeypatch, refine):
    verdicts = iter([False])
    monkeypatch.setattr(Scorer, "audit", lambda *_: next(verdicts))
    with pytest.raises(FalconError, match="depend on the positions alone"):
        ensemble.reweight(beads(wall=14.5)[0], refine=refine, bridge_size=256)


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@needs_python_force
def test_files_hold_no_code_and_run_none(ensemble, tmp_path):
    path, sprung = tmp_path / "costly", tmp_path / "sprung"
    ensemble.reweight(Costly().system(), max_energy_calls=300).save(path)
    assert b"PythonForce" not in path.read_bytes()
    with pytest.raises(FalconError, match="Pass it again"):
        Ensemble.load(path).reweight(temperature=310)
    assert_agrees(Ensemble.load(path, seed=0).reweight(beads()[0]).free_energy(), exact()[0], 0.1)

    system = beads()[0]
    system.addForce(openmm.PythonForce(Trap(sprung)))
    ensemble.save(path)
    arrays, metadata = _CONTAINER.read(path)
    metadata["provenance"]["system"] = openmm.XmlSerializer.serialize(system)
    _CONTAINER.write(path, arrays, metadata)
    with pytest.raises(FalconError, match="may run code"):
        Ensemble.load(path).reweight(temperature=310)
    assert not sprung.exists()


def test_masses_count_where_there_are_constraints():
    def rigid(centre):
        return chain(3, masses=[50.0, centre, 50.0], rigid=True, angle=2.4, angle_stiffness=20.0)[::2]

    def log_z(centre):
        coupling = 50 / (50 + centre)

        def density(angle):
            return (
                math.sin(angle)
                * math.sqrt(1 - (coupling * math.cos(angle)) ** 2)
                * math.exp(-10 * (angle - 2.4) ** 2 / KT)
            )

        return math.log(quad(density, 0, math.pi)[0])

    ensemble = FalconSampler(*rigid(150.0), seed=0, cache=False).sample(10_000)
    assert log_z(150) - log_z(8) > 0.15
    for refine in (False, True):
        light = ensemble.reweight(rigid(8.0)[0], refine=refine, bridge_size=SMALL)
        assert_agrees(light.free_energy_change(reduced=True), log_z(150) - log_z(8), 0.01)
        bonds = np.diff(light.resample(50).positions._value, axis=1)
        np.testing.assert_allclose(np.linalg.norm(bonds, axis=2), 0.2, rtol=1e-5)


def test_a_held_torsion_stays_held_and_virtual_sites_move():
    def with_site(share):
        system, _, positions = chain(4)
        system.addParticle(0)
        system.setVirtualSite(4, openmm.TwoParticleAverageSite(0, 1, share, 1 - share))
        return system, np.vstack([positions, positions[:1]])

    ensemble = FalconSampler(*with_site(0.5), hold=[(1, 2)], seed=0, cache=False).sample(4000)
    phi = np.linspace(math.pi / 2, 3 * math.pi / 2, 2001)
    for refine, kt in ((False, 1.05 * KT), (True, 2 * KT)):
        new = ensemble.reweight(with_site(0.25)[0], temperature=300 * kt / KT, refine=refine, bridge_size=SMALL)
        torsion = math.pi * np.exp(-2 * (1 + np.cos(3 * phi)) / kt).mean()
        z = 8 * math.pi**2 * bond_integral(kt=kt) ** 3 * angle_integral(kt=kt) ** 2 * torsion
        assert_agrees(new.free_energy(), -kt * math.log(z), 0.05 * kt)
        copies = new.resample(500)
        assert (abs(degrees(copies, [0, 1, 2, 3])) > 90).all()
        x = copies.positions._value
        np.testing.assert_allclose(x[:, 4], 0.25 * x[:, 0] + 0.75 * x[:, 1], atol=1e-6)


def test_other_molecules_are_refused():
    system, topology, positions = generic("dichloroethene")
    snapshot = Snapshot(system, positions, topology=topology)
    known = {"provenance": Provenance.of(snapshot, perceive(snapshot)), "topology": topology}
    ensemble = ensemble_of(np.zeros(100), np.zeros(100), positions=np.float32([positions] * 100), **known)
    bromide, no_barrier, cis = copy.deepcopy(system), copy.deepcopy(system), context_of(system)
    bromide.setParticleMass(0, app.element.bromine.mass)
    no_barrier.removeForce(2)
    cis.setPositions(positions[[4, 1, 2, 3, 0, 5]])
    for other, message in (
        (beads()[0], "5 particles"),
        (generic("dichloroethene", constraints=app.HBonds)[0], "constraints"),
        (generic("C=C(Cl)Cl")[0], "does not fit|bonds"),
        (bromide, "element"),
        (no_barrier, "held configuration"),
        (cis, "positions differ"),
        (topology, "System, Context or Simulation"),
    ):
        with pytest.raises(FalconError, match=message):
            ensemble.reweight(other)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.reweight(), "needs a System"),
        (lambda e: e.reweight(temperature=-5), "above 0"),
        (lambda e: e.reweight(temperature=310, max_energy_calls=10), "200 or more"),
        (lambda e: e.reweight(temperature=310, max_energy_calls=500), "no cheaper System"),
        (lambda e: e.reweight(temperature=310, refine="yes"), "refine must be"),
        (lambda e: e.resample(100).reweight(temperature=310), "Reweight first"),
        (lambda e: e.free_energy_change(), "result of reweight"),
    ],
)
def test_bad_input_names_its_cause(ensemble, call, message):
    with pytest.raises(FalconError, match=message):
        call(ensemble)


def test_the_error_of_a_change_knows_that_the_draws_are_shared():
    rng, repeats, scores = np.random.default_rng(0), 200, []
    for _ in range(repeats):
        old = populations(rng, 40, 25)._draws
        # exp(0.1 x) has the mean exp(0.005).
        new = Estimator(replace(old, log_weights=old.log_weights + 0.1 * old.energies))
        value, error = new.free_energy_change(old.log_weights, old.signs)
        assert error < new.free_energy()[1]
        scores.append((value + 0.005) / error)
    assert abs(np.mean(scores)) < 4 / math.sqrt(repeats)
    assert abs(np.std(scores) - 1) < 4 / math.sqrt(2 * repeats)


@pytest.mark.parametrize(
    ("make", "groups", "size"),
    [
        (lambda rng: noisy(rng, 700, 0.4), 500, 1),
        (lambda rng: folded(rng, 2000), 64, 10),
        (lambda rng: populations(rng, 45, 20), 32, 50),
    ],
)
def test_thinned_draws_are_unbiased_and_their_errors_honest(make, groups, size):
    rng, repeats, scores = np.random.default_rng(0), 200, []
    for _ in range(repeats):
        draws = thin(make(rng)._draws, groups, size, rng)
        estimator = Estimator(draws)
        (free_energy, error), (mean, error_of_mean) = estimator.free_energy(), estimator.average(draws.energies)
        scores.append([free_energy / error, mean / error_of_mean])
    assert (abs(np.mean(scores, 0)) < 4 / math.sqrt(repeats)).all()
    assert (abs(np.std(scores, 0) - 1) < 4 / math.sqrt(2 * repeats)).all()
