import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import mdtraj
import peroxide
import pytest
from exact import KT, assert_agrees

from openmmfalcon import Ensemble, Estimate, UnreliableEstimateError
from openmmfalcon.cli.main import main
from openmmfalcon.training.learner import Learner
from openmmfalcon.training.trainer import Trainer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def command(tmp_path, tmp_path_factory, monkeypatch, capsys):
    """Runs `sample` on hydrogen peroxide, trained once, and returns the exit code, the JSON and the last error line."""
    monkeypatch.setenv("OPENMMFALCON_CACHE", str(tmp_path_factory.getbasetemp() / "command-cache"))
    monkeypatch.chdir(tmp_path)
    files = peroxide.write(tmp_path, "amber")

    def run(*options):
        usual = ["--solvent", "vacuum", "--seed", "0", "-n", "5000", "--no-plots", "--json", "-o", "out"]
        code = main(["sample", *map(str, files), *usual, *options])
        out, err = capsys.readouterr()
        return code, json.loads(out), err.strip().rpartition("\n")[2]

    return run


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def raising(error):
    def function(*_):
        raise error

    return function


def test_the_results_agree_with_quadrature_and_with_each_other(command):
    code, report, _ = command("-T", "350K", "--frames", "50", "--format", "XTC")
    assert (code, report["status"], report["refused"]) == (0, "ok", {})
    found = report["free_energy"]
    assert_agrees(Estimate(found["value"], found["error"]), peroxide.free_energy(KT * 350 / 300), 0.03)
    assert Ensemble.load("out/ensemble.safetensors").free_energy().value._value == found["value"]
    assert mdtraj.load("out/frames.xtc", top="out/topology.pdb").xyz.shape == (50, 4, 3)
    assert len(mdtraj.load("out/conformers.pdb")) == len(report["conformers"]) - 1
    assert sorted(contents("out")) == sorted(report["files"])
    assert json.loads(contents("out")["summary.json"]) == report
    assert "solvent      vacuum" in Path("out/summary.txt").read_text(encoding="utf-8")
    again = command("-T", "350", "--model", "out/model.safetensors", "--overwrite")[1]
    assert again["free_energy"] == found
    assert "frames.xtc" not in contents("out")


def test_earlier_results_survive_every_failure(command, monkeypatch):
    command()
    before = contents("out")
    code, _, error = command()
    assert code == 2 and "--overwrite" in error
    assert command("--overwrite", "--hold", "0,9")[0] == 2
    for failure, expected in ((OSError(errno.ENOSPC, "No space left"), 1), (KeyError(1), 1), (KeyboardInterrupt, 130)):
        monkeypatch.setattr(Ensemble, "write_trajectory", raising(failure))
        code, report, error = command("--overwrite")
        assert code == expected and error == f"openmmfalcon: {report['status']}: {report['message']}"
    assert contents("out") == before


def test_a_refusal_shows_everywhere_and_keeps_the_earlier_answer(command):
    command()
    before = contents("out")
    for _ in range(2):
        code, report, error = command("--overwrite", "-n", "5")
    assert (code, report["status"], report["free_energy"]) == (3, "refused", None)
    assert report["refused"]["free_energy"] in error
    assert "free energy  refused" in Path("out/summary.txt").read_text(encoding="utf-8")
    assert len(Ensemble.load("out/ensemble.safetensors")) == 5
    assert contents("out/previous") == before


def test_a_model_that_misses_basins_gives_only_a_refusal(command, monkeypatch):
    monkeypatch.setattr(Trainer, "train", raising(UnreliableEstimateError("Too flexible.")))
    code, report, _ = command("--no-cache")
    assert (code, report["refused"]["mean_energy"]) == (3, "Too flexible.")
    assert sorted(contents("out")) == ["summary.json", "summary.txt"]


@pytest.mark.parametrize(("stop", "expected"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (None, 4)])
def test_a_stop_stores_the_training(command, monkeypatch, tmp_path, stop, expected):
    monkeypatch.setenv("OPENMMFALCON_CACHE", str(tmp_path / "own-cache"))

    def stall(*_):
        if stop:
            os.kill(os.getpid(), stop)
        else:
            assert 0 < signal.setitimer(signal.ITIMER_REAL, 0.01)[0] <= 600  # The clock jumps to the limit.
        time.sleep(60)

    monkeypatch.setattr(Learner, "round", stall)
    code, _, error = command("--time-limit", "10m")
    assert code == expected and "in the cache" in error
    assert len(list((tmp_path / "own-cache").glob("*.safetensors"))) == 1
    assert not Path("out").exists()


def test_inspect_gives_the_start_energy(tmp_path, capsys):
    peroxide.write(tmp_path, "charmm")
    assert main(["inspect", str(tmp_path), "--solvent", "vacuum", "--hold", "O1,O2"]) == 0
    summary = capsys.readouterr().out
    assert f"start energy {peroxide.start_energy():.2f}" in summary and "PER1:O1-PER1:O2" in summary


@pytest.mark.parametrize("options", ["-n 0", "-n 2.5", "-T nan", "--time-limit 1y", "--hold 1", "--solvent water"])
def test_a_bad_option_is_one_line(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sample", "a.pdb", *options.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert options.split()[0] in line


def test_a_file_that_the_force_fields_swallow_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sample", "-f", "amber14-all.xml", "a.pdb"])
    assert "FILE, before any --forcefield" in capsys.readouterr().err


def test_help_and_missing_files_import_nothing_slow():
    for arguments, code in ((["sample", "--help"], 0), (["sample", "missing.pdb"], 2)):
        command = [sys.executable, "-X", "importtime", "-m", "openmmfalcon", *arguments]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == code
        assert not {"torch", "openmm", "numpy"} & set(run.stderr.split())


def test_the_example_writes_its_plots(tmp_path, examples_cache):
    script = 'openmmfalcon() { "$PYTHON" -m openmmfalcon "$@"; }; source "$0" -n 20000'
    environment = os.environ | {"PYTHON": sys.executable, "OPENMMFALCON_CACHE": str(examples_cache)}
    subprocess.run(["bash", "-c", script, EXAMPLES / "command_line.sh"], cwd=tmp_path, env=environment, check=True)
    files = contents(tmp_path / "dipeptide")
    assert all(files[f"{name}.png"].startswith(b"\x89PNG") for name in ("energies", "convergence", "ramachandran"))
    assert b"implicit, from the force field" in files["summary.txt"]
