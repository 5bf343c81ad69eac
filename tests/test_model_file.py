import errno
import os
import stat

import pytest
import safetensors.torch
import torch

from openmmfalcon.errors import FalconError
from openmmfalcon.io import model_file
from openmmfalcon.io.model_file import StoredModel, read_model, write_model

SMALL = StoredModel({"w": torch.arange(3.0)}, {"steps": 2})


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "mödel one.falcon"
    write_model(path, SMALL)
    return path


def test_awkward_tensors_and_metadata_come_back_unchanged(path):
    matrix = torch.arange(6.0, requires_grad=True).reshape(2, 3)
    tensors = {
        "matrix": matrix,
        "shared": matrix,
        "transposed": matrix.T,
        "scalar": torch.tensor(0.1, dtype=torch.float64),
        "empty": torch.zeros((0, 4), dtype=torch.int64),
        "flags": torch.tensor([True, False]),
    }
    metadata = {"checksum": "0" * 64, "name": "Å", "nested": [1, {"a": None}], "float": 0.1}
    write_model(str(path), StoredModel(tensors, metadata))
    stored = read_model(path)
    assert stored.metadata == metadata
    torch.testing.assert_close(stored.tensors, tensors, rtol=0, atol=0)
    assert safetensors.torch.load_file(path).keys() == tensors.keys()


def test_every_flipped_bit_and_every_truncation_is_detected(path):
    data = path.read_bytes()
    damaged = [data[:end] for end in range(len(data))] + [data + b"\0"]
    damaged += [data[:i] + bytes([data[i] ^ (1 << bit)]) + data[i + 1 :] for i in range(len(data)) for bit in range(8)]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(FalconError, match=r"damaged|newer"):
            read_model(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save(SMALL.tensors, path),
        lambda path: safetensors.torch.save_file(SMALL.tensors, path),
        lambda path: safetensors.torch.save_file(SMALL.tensors, path, {"format": "pt"}),
        lambda path: path.write_text("ATOM      1  CH3 ACE A   1\n"),
    ],
)
def test_foreign_files_are_named_as_such(path, write):
    write(path)
    with pytest.raises(FalconError, match="not an openmmfalcon model"):
        read_model(path)


@pytest.mark.parametrize(("change", "message"), [(1, r"newer.*Upgrade"), (-1, "too old")])
def test_other_versions_are_refused(path, monkeypatch, change, message):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", model_file.FORMAT_VERSION + change)
        write_model(path, SMALL)
    with pytest.raises(FalconError, match=message):
        read_model(path)


def test_bad_paths_are_refused(tmp_path):
    for bad in (tmp_path / "missing" / "model", tmp_path):
        with pytest.raises(FalconError, match="Cannot read"):
            read_model(bad)
        with pytest.raises(FalconError, match="Cannot write"):
            write_model(bad, SMALL)
    with pytest.raises(FalconError, match="named by a path"):
        read_model(3)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), FalconError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch, failure, raised):
    def fail(descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_model(path, StoredModel({}, {"steps": 8}))
    assert read_model(path).metadata == SMALL.metadata
    assert list(path.parent.iterdir()) == [path]


def test_permissions_and_links_behave_as_in_an_ordinary_write(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path.name)
    write_model(link, StoredModel({}, {"steps": 8}))
    assert link.is_symlink()
    assert read_model(path).metadata == {"steps": 8}
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
