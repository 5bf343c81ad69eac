import csv
import json
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import dask
import peroxide
import psutil
import pytest
from clusters import local_client
from exact import assert_agrees

from openmmfalcon import Estimate
from openmmfalcon.cli import job
from openmmfalcon.cli.main import main
from openmmfalcon.cli.outcome import Status, ended


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the folder `in`, and returns the exit code and the table's rows by name."""
    monkeypatch.chdir(tmp_path)

    def run(*options):
        code = main(["folder", "in", "--solvent", "vacuum", "--seed", "0", "-n", "5000", "--no-plots", *options])
        with Path("in-results/results.csv").open(encoding="utf-8", newline="") as file:
            return code, {row["molecule"]: row for row in csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)}

    return run


@contextmanager
def sabotage(**actions):
    """Applies each action once to the process of the molecule with that name, as soon as it has started."""
    ending = threading.Event()

    def watch():
        while actions and not ending.wait(0.02):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if "openmmfalcon.cli.child" in (words := process.cmdline()):
                        actions.pop(Path(json.loads(words[-1])["output"]).name, id)(process)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        ending.set()
        watcher.join()
    assert not actions


def test_a_folder_gives_one_table_resumes_and_notices_changes(command, monkeypatch):
    peroxide.write(Path("in/=1+1 é"), "gromacs")
    peroxide.write(Path("in"), "amber", "007")[0].write_text("%VERSION and no more")
    peroxide.write(Path("in"), "system", "crash")
    with sabotage(crash=psutil.Process.kill):
        code, rows = command("--workers", "2")
    statuses = {name: row["status"] for name, row in rows.items()}
    assert (code, statuses) == (5, {"007": "bad input", "'=1+1 é": "ok", "crash": "failed"})
    assert "007.prmtop" in rows["007"]["message"] and "signal 9" in rows["crash"]["message"]
    good = rows["'=1+1 é"]
    assert_agrees(Estimate(good["free_energy_kj_per_mol"], good["free_energy_error"]), peroxide.free_energy(), 0.03)

    def names_run(*options):
        names = []
        monkeypatch.setattr(job.Job, "run", lambda self, _: names.append(self.output.name) or ended(Status.FAILED, ""))
        table = command("--workers", "1", *options)[1]
        assert "=1+1 é" in names or table["'=1+1 é"] == good
        return names

    peroxide.write(Path("in"), "system", "new")
    assert names_run() == ["new", "007", "crash"]
    assert "=1+1 é" in names_run("-T", "310")
    assert "=1+1 é" not in names_run("--time-limit", "2h", "--threads", "2")
    for file in (Path("in/=1+1 é/peroxide.itp"), Path("in-results/=1+1 é/frames.dcd")):
        original = file.read_bytes()
        file.write_bytes(original + b"; edited") if file.suffix == ".itp" else file.unlink()
        assert "=1+1 é" in names_run()
        file.write_bytes(original)


def test_the_time_limit_ends_a_process_that_hangs(command, monkeypatch):
    monkeypatch.setattr(job, "_GRACE_SECONDS", 0.2)
    peroxide.write(Path("in"), "system", "hangs")
    with sabotage(hangs=psutil.Process.suspend):
        code, rows = command("--time-limit", "1")
    assert (code, rows["hangs"]["status"]) == (5, "timed out")
    assert not any("openmmfalcon.cli.child" in child.cmdline() for child in psutil.Process().children())


def test_ctrl_c_leaves_a_table(command):
    for name in "ab":
        peroxide.write(Path("in"), "system", name)
    with sabotage(a=lambda _: os.kill(os.getpid(), signal.SIGINT)):
        code, rows = command("--workers", "1")
    assert (code, rows["a"]["status"], rows["b"]["status"]) == (130, "stopped", "not run")


def test_a_dask_worker_that_dies_costs_at_most_its_molecule(command):
    for name in ("fatal", "sparse"):
        peroxide.write(Path("in"), "system", name)
    orphans = []

    def kill_worker(process):
        orphans.append(process)
        process.parent().kill()

    no_second_try = dask.config.set({"distributed.scheduler.allowed-failures": 0})
    with no_second_try, local_client(workers=2) as client, sabotage(fatal=kill_worker):
        code, rows = command("-n", "5", "--scheduler", client.scheduler.address)
    assert (code, rows["fatal"]["status"], rows["sparse"]["status"]) == (5, "failed", "refused")
    assert "worker" in rows["fatal"]["message"] and rows["sparse"]["free_energy_kj_per_mol"] == ""
    with suppress(psutil.NoSuchProcess):
        while orphans[0].status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    assert not Path("in-results/fatal/summary.json").exists()


def test_other_programs_files_are_left_alone(command, capsys):
    peroxide.write(Path("in"), "system")
    _, theirs = peroxide.write(Path("in-results/peroxide"), "system", "topology")
    assert "topology.pdb exists already" in command()[1]["peroxide"]["message"]
    assert theirs.exists()
    Path("in-results/results.csv").write_text('"molecule"\n"mine"\n')
    assert command() == (2, {"mine": {"molecule": "mine"}})
    assert "would be lost" in capsys.readouterr().err
