import os
import subprocess
import sys
from pathlib import Path

import pytest
from molecules import generic, peptide

from openmmfalcon import FalconSampler


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENMMFALCON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def examples_cache(tmp_path_factory):
    """One folder for all examples and test processes, so that each molecule is trained once."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "examples-cache"


@pytest.fixture
def run_example(tmp_path, examples_cache):
    """Runs a script of `examples/` in an empty folder and returns what it prints."""

    def run(name, *arguments):
        command = [sys.executable, Path(__file__).parents[1] / "examples" / name, *map(str, arguments)]
        environment = os.environ | {"OPENMMFALCON_CACHE": str(examples_cache)}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="session")
def butane():
    return generic("butane")


@pytest.fixture(scope="session")
def butane_model(butane, tmp_path_factory):
    """The path of a trained model."""
    path = tmp_path_factory.mktemp("models") / "butane.safetensors"
    FalconSampler(butane[0], butane[2], seed=0, cache=False).save(path)
    return path


@pytest.fixture(scope="session")
def dipeptide_sampler():
    """The paper's alanine dipeptide, from a bare System."""
    return FalconSampler(peptide("ACE ALA NME")[0], seed=0, cache=False)
