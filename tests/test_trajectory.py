import math
import tracemalloc

import mdtraj
import numpy as np
import pytest
from molecules import generic, peptide
from openmm import unit

from openmmfalcon.errors import FalconError
from openmmfalcon.io.trajectory import read_frames
from openmmfalcon.molecule import geometry
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot


@pytest.fixture(scope="module")
def molecule():
    system, topology, positions = peptide("ACE ALA NME")
    return perceive(Snapshot(system, positions, topology=topology))


def numbered(molecule, n, spacing=0.01):
    """Frames whose x offset tells which they are."""
    return molecule.positions + spacing * np.arange(n)[:, None, None] * [1, 0, 0]


def as_mdtraj(frames, molecule):
    return mdtraj.Trajectory(frames, mdtraj.Topology.from_openmm(molecule.topology))


def test_arrays_quantities_and_trajectories_give_the_same_frames(molecule):
    frames = numbered(molecule, 5)
    trajectory = as_mdtraj(frames, molecule)
    states = [frame * unit.nanometer for frame in frames]
    for source in (frames, 10 * frames * unit.angstrom, states, trajectory, [trajectory[:2], trajectory[2:]]):
        np.testing.assert_allclose(read_frames(source, molecule, limit=10), frames, atol=1e-6)
    assert read_frames(frames[0], molecule, limit=10).shape == (1, 22, 3)


@pytest.mark.parametrize(
    "name", ["a.dcd", "a.DCD", "a.xtc", "a.trr", "a.PDB", "a.pdb.gz", "a.gro", "é 1.0.xyz", "é.dcd"]
)
def test_files_are_read(molecule, tmp_path, name):
    frames = numbered(molecule, 4)
    plain = tmp_path / name.lower().replace("é", "e")
    as_mdtraj(frames, molecule).save(str(plain))
    path = plain.rename(tmp_path / name)
    read = read_frames([path, str(path)], molecule, limit=10)
    np.testing.assert_allclose(read, np.concatenate([frames, frames]), atol=1e-3)


def test_long_input_is_thinned_evenly_across_files(molecule, tmp_path):
    frames = numbered(molecule, 5003)
    paths = [tmp_path / "first.dcd", tmp_path / "second.dcd"]
    for path, part in zip(paths, (frames[:4501], frames[4501:]), strict=True):
        as_mdtraj(part, molecule).save(str(path))
    read = read_frames(paths, molecule, limit=100)
    numbers = np.round((read[:, 0, 0] - frames[0, 0, 0]) / 0.01)
    assert len(np.unique(numbers)) == 100
    assert np.abs(numbers - np.linspace(0, 5002, 100)).max() < 50


def test_a_long_array_is_not_copied_whole(molecule):
    frames = np.tile(np.float32(molecule.positions), (100_000, 1, 1))
    tracemalloc.start()
    read = read_frames(unit.Quantity(frames, unit.nanometer), molecule, limit=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(read) == 100
    assert peak < frames.nbytes / 3


def test_frames_broken_over_a_triclinic_box_are_made_whole(molecule):
    rng = np.random.default_rng(0)
    box = np.array([[2.0, 0, 0], [0.9, 1.8, 0], [-0.8, 0.7, 1.5]])
    frames = numbered(molecule, 20)
    trajectory = as_mdtraj(frames + rng.integers(-2, 3, size=frames.shape) @ box, molecule)
    trajectory.unitcell_vectors = np.tile(box, (20, 1, 1))
    before = trajectory.xyz.copy()
    read = read_frames(trajectory, molecule, limit=20)
    np.testing.assert_allclose(read - read[:, :1], frames - frames[:, :1], atol=1e-5)
    np.testing.assert_array_equal(trajectory.xyz, before)


def test_the_placeholder_box_of_a_pdb_file_is_ignored(molecule):
    frames = numbered(molecule, 3)
    trajectory = as_mdtraj(frames, molecule)
    trajectory.unitcell_vectors = np.tile(0.1 * np.eye(3), (3, 1, 1))
    np.testing.assert_allclose(read_frames(trajectory, molecule, limit=5), frames, atol=1e-6)


def test_relabelled_hydrogens_are_accepted(molecule):
    frames = numbered(molecule, 3)
    frames[:, [0, 2]] = frames[:, [2, 0]]
    assert not molecule.held.contains(frames).any()
    np.testing.assert_array_equal(read_frames(frames, molecule, limit=5), frames)


def test_frames_with_a_crossed_peptide_bond_are_left_out(molecule):
    frames = numbered(molecule, 3)
    x = frames[1]
    x[:6] = (x[:6] - x[4]) @ geometry.rotation(x[6] - x[4], math.pi) + x[4]
    np.testing.assert_array_equal(read_frames(frames, molecule, limit=5), frames[[0, 2]])
    with pytest.raises(FalconError, match=r"No frame.*ACE1:C-ALA2:N"):
        read_frames(frames[1], molecule, limit=5)


def test_the_other_isomer_of_a_double_bond_is_refused():
    system, _, x = generic("dichloroethene")
    trans = perceive(Snapshot(system, x))
    x[[3, 5]] = (x[[3, 5]] - x[2]) @ geometry.rotation(x[2] - x[1], math.pi) + x[2]
    with pytest.raises(FalconError, match=r"another stereoisomer.*C1-C2"):
        read_frames(np.stack([trans.positions, x]), trans, limit=5)


def test_bad_frames_are_refused(molecule):
    frames = numbered(molecule, 3)
    for source, message in [
        (frames[:, :21], r"shape \(frames, 22, 3\)"),
        (as_mdtraj(frames, molecule).atom_slice(range(20)), r"shape \(frames, 22, 3\)"),
        (frames[:, ::-1], "another order"),
        (10 * frames, "ångström"),
        (frames * [[[1]], [[np.nan]], [[1]]], "NaN"),
        (frames[:0], "no frames"),
        ([], "no frames"),
        (-frames, r"another stereoisomer.*ALA2:CA"),
        ({"frames": frames}, "array of numbers"),
    ]:
        with pytest.raises(FalconError, match=message):
            read_frames(source, molecule, limit=5)


def test_bad_files_are_refused(molecule, tmp_path):
    as_mdtraj(numbered(molecule, 3), molecule).atom_slice(range(20)).save(str(tmp_path / "short.xtc"))
    for name in ("damaged.dcd", "frames.unknown"):
        (tmp_path / name).write_text("not a trajectory")
    for name in ("short.xtc", "damaged.dcd", "frames.unknown"):
        with pytest.raises(FalconError, match=r"cannot read.*22 particles"):
            read_frames(tmp_path / name, molecule, limit=5)
    with pytest.raises(FalconError, match="no trajectory at"):
        read_frames(tmp_path / "missing.dcd", molecule, limit=5)
