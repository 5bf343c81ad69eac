import csv
import errno
import math
import os
import pickle
import resource
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import mdtraj
import numpy as np
import pytest
import safetensors.numpy
from molecules import STRUCTURES
from openmm import app, unit
from synthetic_ensembles import carbon_chain, ensemble_of, folded, noisy, pareto, populations, x_of

from openmmfalcon import Ensemble, FalconError, UnreliableEstimateError
from openmmfalcon.io.model_file import StoredModel, write_model

PEPTIDE = app.PDBFile(str(STRUCTURES / "alanine_dipeptide.pdb"))
FORMATS = ["dcd", "xtc", "pdb"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "énsemble one.falcon"


def jiggled_peptide(rng, n):
    positions = PEPTIDE.getPositions(asNumpy=True)._value + rng.normal(0, 0.01, (n, 22, 3))
    return ensemble_of(
        rng.normal(size=n), rng.normal(size=n), positions=np.float32(positions), topology=PEPTIDE.topology
    )


@contextmanager
def disk_with_room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: folded(rng, 3000),
        lambda rng: populations(rng, 32, 50),
        lambda rng: noisy(rng, 2000, 0.5).resample(3000),
        lambda rng: Ensemble.merge([noisy(rng, 500, 0.5), populations(rng, 32, 50)]),
    ],
)
def test_a_loaded_ensemble_gives_the_same_answers(rng, path, make):
    ensemble = make(rng)
    ensemble.save(path)
    loaded = Ensemble.load(str(path))
    np.testing.assert_array_equal(loaded.positions._value, ensemble.positions._value)
    np.testing.assert_array_equal(loaded.weights, ensemble.weights)
    assert loaded.temperature == ensemble.temperature
    assert loaded.diagnostics == ensemble.diagnostics
    assert vars(loaded.free_energy()) == vars(ensemble.free_energy())
    assert vars(loaded.average(x_of(loaded))) == vars(ensemble.average(x_of(ensemble)))
    assert safetensors.numpy.load_file(path)["log_weights"].tobytes() == ensemble.log_weights.tobytes()


def test_every_release_opens_format_1():
    ensemble = Ensemble.load(Path(__file__).parent / "data" / "ensemble-format-1.safetensors", seed=0)
    assert (len(ensemble), ensemble.temperature, ensemble.topology.getNumBonds()) == (200, 300 * unit.kelvin, 5)
    assert ensemble.diagnostics.refined
    assert ensemble.provenance["versions"]["openmmfalcon"] == "0.1.0"
    assert ensemble.provenance["held"] == ["double bond MOL1:Cl0-MOL1:C1-MOL1:C2-MOL1:Cl3: trans"]
    # As they were before it was saved.
    assert ensemble.free_energy().value._value == pytest.approx(105.661045212)
    assert ensemble.free_energy_change(reduced=True).value == pytest.approx(-0.169792348)
    assert ensemble.average(ensemble.potential_energies).value._value == pytest.approx(12.518633935)
    # It was reweighted from 290 K, and its System is still there to go back.
    assert ensemble.reweight(temperature=290).free_energy_change(reduced=True).value == pytest.approx(0.169792348)


def test_refusals_survive_a_file(rng, path):
    ensemble = noisy(rng, 500, 0.5)
    ensemble.save(path)
    assert len(Ensemble.merge([Ensemble.load(path), noisy(rng, 100, 0.5)])) == 600
    for twin in (ensemble, Ensemble.load(path)):
        with pytest.raises(FalconError, match="share draws"):
            Ensemble.merge([Ensemble.load(path), twin])
    pareto(rng, 100_000, 0.9).resample(200).save(path)
    with pytest.raises(UnreliableEstimateError):
        Ensemble.load(path).free_energy()
    with pytest.raises(FalconError, match="Merge first"):
        Ensemble.merge([Ensemble.load(path), ensemble])


def test_jobs_that_load_one_file_pick_different_draws_unless_seeded(rng, path):
    noisy(rng, 5000, 0.5).save(path)
    picks = [x_of(Ensemble.load(path, seed=seed).resample(20)).tolist() for seed in (None, None, 1, 1)]
    assert picks[0] != picks[1]
    assert picks[2] == picks[3]


def test_the_topology_comes_back_whole(rng, path):
    topology = app.Topology()
    residue = topology.addResidue("LÍG", topology.addChain("Q"), "-7", "B")
    atoms = [topology.addAtom("D'", app.element.deuterium, residue, "12"), topology.addAtom("LP", None, residue)]
    atoms[0].formalCharge = -1
    topology.addBond(*atoms, app.Double, 2)
    topology.setUnitCellDimensions([1, 2, 3])
    ensemble_of(rng.normal(size=5), np.zeros(5), topology=topology).save(path)

    def described(topology):
        atoms = [(a.name, a.element, a.id, a.formalCharge) for a in topology.atoms()]
        residues = [(r.name, r.id, r.insertionCode, r.chain.id) for r in topology.residues()]
        return atoms, residues, [(b.type, b.order) for b in topology.bonds()], topology.getPeriodicBoxVectors()

    assert described(Ensemble.load(path).topology) == described(topology)


def test_saving_and_loading_make_no_second_copy(rng, path):
    positions = rng.random((20_000, 50, 3), dtype=np.float32)
    ensemble = ensemble_of(np.zeros(20_000), np.zeros(20_000), positions=positions, topology=carbon_chain(50))
    for action, copies in ((ensemble.save, 0), (Ensemble.load, 1)):
        tracemalloc.start()
        action(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (copies + 0.2) * positions.nbytes


def test_damaged_and_foreign_files_are_refused(rng, path):
    noisy(rng, 100, 0.9).save(path)
    data = path.read_bytes()
    for content, message in (
        (data[:-1], "damaged"),
        (data[:-9] + b"\xff" + data[-8:], "damaged"),
        (data.replace(b'"version":"1"', b'"version":"2"'), "newer"),
        (b"", "not an openmmfalcon ensemble"),
        (pickle.dumps([1, 2]), "not an openmmfalcon ensemble"),
    ):
        path.write_bytes(content)
        with pytest.raises(FalconError, match=message):
            Ensemble.load(path)
    write_model(path, StoredModel({}, {}))
    with pytest.raises(FalconError, match=r"written by Ensemble\.save"):
        Ensemble.load(path)
    with pytest.raises(FalconError, match="Cannot read"):
        Ensemble.load(path.with_name("missing"))


@pytest.mark.parametrize("suffix", [*FORMATS, "DCD"])
def test_frames_stay_in_step_with_their_weights(rng, tmp_path, suffix):
    sound = jiggled_peptide(rng, 40)
    positions, log_weights = sound.positions._value.copy(), sound.log_weights.copy()
    positions[3], positions[4, 0], positions[5, 1], log_weights[3:7] = np.nan, np.inf, 1e12, -np.inf
    ensemble = ensemble_of(x_of(sound), log_weights, positions=positions, topology=PEPTIDE.topology)
    (folder := tmp_path / "résultats 1").mkdir()
    frames, table = ensemble.write_trajectory(folder / f"främes 1.{suffix}")
    assert sorted(folder.iterdir()) == [frames, table]
    frames = frames.rename(tmp_path / f"plain.{suffix.lower()}")
    found = mdtraj.load(frames) if suffix == "pdb" else mdtraj.load(frames, top=STRUCTURES / "alanine_dipeptide.pdb")
    positions[3:6] = positions[log_weights.argmax()]
    np.testing.assert_allclose(found.xyz, positions, atol=6e-4)
    assert [residue.name for residue in found.topology.residues] == ["ACE", "ALA", "NME"]
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [float(row["weight"]) for row in rows] == ensemble.weights.tolist()
    assert [int(row["frame"]) for row in rows] == list(range(40))


def test_resampled_frames_follow_the_weights_and_leave_no_stale_table(rng, tmp_path):
    ensemble, path = ensemble_of(np.array([1.0, 2.0]), np.array([0.0, math.log(3)])), tmp_path / "frames.xtc"
    assert ensemble.write_trajectory(path, resample=12_000) == [path]
    found = mdtraj.load(path, top=ensemble.to_mdtraj().topology)
    assert found.xyz[:, 1, 0].mean() == pytest.approx(1.75)
    ensemble.write_trajectory(path)
    _, table = ensemble.write_trajectory(path, resample=4)
    assert np.loadtxt(table, delimiter=",", skiprows=1)[:, 1].tolist() == [0.25] * 4


@pytest.mark.parametrize("suffix", [*FORMATS, "falcon"])
def test_a_full_disk_leaves_the_old_files_and_nothing_else(rng, tmp_path, suffix):
    path, large = tmp_path / f"out.{suffix}", jiggled_peptide(rng, 300)
    write = Ensemble.save if suffix == "falcon" else Ensemble.write_trajectory
    write(large, path)
    needed = path.stat().st_size
    write(jiggled_peptide(rng, 3), path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for room in (0, 50, needed // 2, needed - 1):
        with pytest.raises(FalconError, match="Cannot write"), disk_with_room_for(room):
            write(large, path)
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_frames_are_not_replaced_if_their_weights_cannot_be(rng, tmp_path, monkeypatch):
    frames, _ = jiggled_peptide(rng, 3).write_trajectory(tmp_path / "out.dcd")
    before, outcomes = frames.read_bytes(), iter([None, OSError(errno.ENOSPC, "No space left on device")])

    def second_one_fails(descriptor):
        if failure := next(outcomes):
            raise failure

    monkeypatch.setattr(os, "fsync", second_one_fails)
    with pytest.raises(FalconError, match="No space"):
        jiggled_peptide(rng, 5).write_trajectory(frames)
    assert frames.read_bytes() == before


def test_a_saved_file_has_ordinary_permissions(rng, path):
    noisy(rng, 10, 0.9).save(path)
    path.with_name("ordinary").touch()
    assert path.stat().st_mode == path.with_name("ordinary").stat().st_mode


def test_bad_trajectory_paths_are_refused(rng, tmp_path):
    for bad, message in ((tmp_path / "a.trr", r"\.dcd, \.xtc or \.pdb"), (tmp_path / "no" / "a.dcd", "Cannot write")):
        with pytest.raises(FalconError, match=message):
            noisy(rng, 10, 0.9).write_trajectory(bad)
