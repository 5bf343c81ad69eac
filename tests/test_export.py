import json
import math
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from exact import KT, assert_agrees, chain_free_energy
from molecules import chain, generic

from openmmfalcon import BatchedEnergy, FalconError, FalconSampler
from openmmfalcon.io.torchscript import ExportedProposal

# TorchScript's deprecation must not get out.
pytestmark = pytest.mark.filterwarnings("error:.*torch.jit")

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["openmmfalcon"] = sys.modules["openmm"] = None
import torch

model = torch.jit.load("chain.pt")
torch.manual_seed(0)
noise = torch.randn(20_000, model.n_noise)
whole = model(noise)
for size in (0, 1, 7, 2049):
    for part, reference in zip(model(noise[:size].double()), whole):
        torch.testing.assert_close(part, reference[:size], atol=1e-3, rtol=0)
assert not any(part.requires_grad for part in whole)
torch.save(whole, "draws.pt")
try:
    model(noise[:, 1:])
except torch.jit.Error as error:
    print(error)
"""


@pytest.fixture(scope="module")
def exported(butane, butane_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("exports") / "my butané.pt"
    FalconSampler(butane[0], butane[2], model=butane_model).export(path)
    return path


@pytest.fixture(scope="module")
def rigid_chain(tmp_path_factory):
    """A file for a System at 400 K, whose constraint lengths are built into the code."""
    path = tmp_path_factory.mktemp("exports") / "rigid.pt"
    system, _, positions = chain(3, rigid=True)
    FalconSampler(system, positions, temperature=400, seed=0, cache=False).train(time_limit=0.5).export(path)
    return path


def rewritten(source, target, ending, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return target


def test_the_file_alone_gives_the_exact_partition_function(tmp_path):
    system, _, positions = chain(4)
    FalconSampler(system, positions, seed=0).train(time_limit=1).export(tmp_path / "chain.pt")
    run = subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "must have shape (batch, 6)" in run.stdout
    drawn, log_q, sign = (part.double().numpy() for part in torch.load(tmp_path / "draws.pt"))
    terms = sign * np.exp(-BatchedEnergy(system).energies(drawn)._value / KT - log_q + chain_free_energy(4) / KT)
    error = terms.std() / math.sqrt(len(terms))
    assert error < 0.01
    assert terms.mean() == pytest.approx(1, abs=4 * error)


@pytest.mark.parametrize("options", [{}, {"steps": 3}, {"refine": True}])
def test_the_draws_and_diagnostics_are_the_samplers(butane, butane_model, exported, options):
    expected = FalconSampler(butane[0], butane[2], model=butane_model, seed=5).sample(2500, **options)
    found = FalconSampler.from_torchscript(butane[0], exported, seed=5).sample(2500, **options)
    assert found.positions._value == pytest.approx(expected.positions._value, abs=1e-6)
    assert found.log_weights == pytest.approx(expected.log_weights, abs=1e-4)
    assert found.diagnostics.steps == expected.diagnostics.steps
    assert found.diagnostics.coverage == expected.diagnostics.coverage is not None


def test_the_files_own_code_draws_until_training_goes_on(butane, exported, monkeypatch):
    calls, call = [], ExportedProposal.__call__
    monkeypatch.setattr(ExportedProposal, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    sampler = FalconSampler.from_torchscript(butane[0], exported, seed=0)
    sampler.sample(10, refine=False)
    assert len(calls) == 1
    sampler.train(time_limit=0.2).sample(10, refine=False)
    assert len(calls) == 1


def test_other_labels_of_equivalent_hydrogens_do_not_get_the_files_code(butane, exported):
    mirrored = butane[2] * [1, 1, -1]
    sampler = FalconSampler.from_torchscript(butane[0], exported, mirrored, seed=0)
    ensemble = sampler.sample(500, refine=False)
    assert sampler._molecule.held.contains(ensemble.positions._value[ensemble.weights != 0]).all()


def test_the_trained_step_count_is_the_files_default(butane, butane_model, tmp_path):
    sampler = FalconSampler(butane[0], butane[2], model=butane_model)
    sampler._model.record.steps = 3
    sampler.export(tmp_path / "three.pt")
    module = ExportedProposal((tmp_path / "three.pt").read_bytes())._module
    noise = torch.randn(50, module.n_noise, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(module(noise), sampler._model.proposal(noise, torch.linspace(0, 1, 4)))
    assert all(parameter.requires_grad for parameter in sampler._model.proposal.parameters())


def test_a_bare_system_takes_the_files_temperature(rigid_chain):
    sampler = FalconSampler.from_torchscript(chain(3, rigid=True)[0], rigid_chain)
    assert sampler._exported is not None
    assert sampler.sample(10).temperature._value == 400


def test_another_force_field_does_not_get_the_files_constraints(rigid_chain):
    sampler = FalconSampler.from_torchscript(chain(3, rigid=True, length=0.21)[0], rigid_chain, seed=0)
    assert "not trained yet" in sampler.summary()
    drawn = sampler.train(time_limit=0.3).sample(100).positions._value
    assert np.linalg.norm(np.diff(drawn, axis=1), axis=2) == pytest.approx(0.21, abs=1e-5)


def test_another_temperature_is_trained_and_checked_anew(tmp_path):
    system, _, positions = chain(3)
    FalconSampler(system, positions, temperature=100, seed=0).train(time_limit=0.3).export(tmp_path / "cold.pt")
    ensemble = FalconSampler.from_torchscript(system, tmp_path / "cold.pt", temperature=300, seed=0).sample(20_000)
    assert ensemble.ess_fraction > 0.9
    assert ensemble.diagnostics.coverage is not None
    assert_agrees(ensemble.free_energy(), chain_free_energy(3), 0.01)


def test_the_file_knows_the_isomer_and_what_is_held(tmp_path):
    system, _, positions = chain(4, barrier=20)
    sampler = FalconSampler(system, positions, hold=[(1, 2)], seed=0).train(time_limit=0.3)
    sampler.export(tmp_path / "held.pt")
    assert FalconSampler.from_torchscript(system, tmp_path / "held.pt").summary() == sampler.summary()


@pytest.mark.parametrize("other", ["ethane", "CC(C)C"])
@pytest.mark.parametrize("with_positions", [False, True])
def test_another_molecule_is_refused(exported, other, with_positions):
    system, _, positions = generic(other)
    with pytest.raises(FalconError, match="another molecule"):
        FalconSampler.from_torchscript(system, exported, positions if with_positions else None)


def test_bad_files_are_refused(butane, butane_model, exported, tmp_path):
    data = exported.read_bytes()
    with zipfile.ZipFile(exported) as archive:
        weights = max((name for name in archive.namelist() if "/data/" in name), key=lambda n: len(archive.read(n)))
        at = data.index(archive.read(weights)) + 5
    (tmp_path / "flipped.pt").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    (tmp_path / "short.pt").write_bytes(data[:-100])
    torch.save({"weights": torch.ones(3)}, tmp_path / "foreign.pt")
    newer = rewritten(
        exported, tmp_path / "new.pt", ".json", lambda text: json.dumps(json.loads(text) | {"version": 2})
    )
    for path, message in [
        (tmp_path / "missing.pt", "Check the path"),
        (tmp_path / "flipped.pt", "damaged"),
        (tmp_path / "short.pt", "damaged"),
        (tmp_path / "foreign.pt", "not a file from FalconSampler.export"),
        (butane_model, "model=path"),
        (newer, "Upgrade"),
        (rewritten(exported, tmp_path / "code.pt", ".py", lambda code: b"?" + code), "cannot load the code"),
    ]:
        with pytest.raises(FalconError, match=message):
            FalconSampler.from_torchscript(butane[0], path)
    with pytest.raises(FalconError, match="not an openmmfalcon model"):
        FalconSampler(butane[0], model=exported)


def test_a_failed_export_leaves_the_old_file(butane, butane_model, tmp_path, monkeypatch):
    def fail(file, data):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    sampler = FalconSampler(butane[0], butane[2], model=butane_model)
    with pytest.raises(FalconError, match="folder that exists"):
        sampler.export(tmp_path / "missing" / "butane.pt")
    (tmp_path / "butane.pt").write_text("old")
    monkeypatch.setattr("pathlib.Path.write_bytes", fail)
    with pytest.raises(FalconError, match="No space left"):
        sampler.export(tmp_path / "butane.pt")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_example(run_example):
    alone, loaded = (float(line.split()[-1]) for line in run_example("torchscript_export.py").splitlines()[-2:])
    # Each has a standard error of 0.005 to 0.01 kJ/mol.
    assert alone == pytest.approx(loaded, abs=0.06)
