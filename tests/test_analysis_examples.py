import csv
import re
from pathlib import Path

import mdtraj
import pytest
from exact import assert_agrees
from matplotlib.image import imread

from openmmfalcon import Estimate

DIPEPTIDE = Path(__file__).parents[1] / "examples" / "structures" / "alanine_dipeptide.pdb"


def test_surfaces(run_example, tmp_path):
    assert run_example("free_energy_surfaces.py", 10_000).count("<Surface of") == 2
    assert [imread(path).std() > 0.05 for path in tmp_path.glob("*.png")] == [True] * 5


def test_nmr_observables(run_example):
    # Hybrid Monte Carlo with backbone jumps by OpenMM alone, with MDTraj's own couplings and errors from 20 blocks.
    reference = [(7.278, 0.009), (0.869, 0.003), (1.791, 0.005), (0.28804, 9e-5), (0.24555, 15e-5), (2.605, 0.013)]
    found = re.findall(r"([\d.]+) ± ([\d.]+)", run_example("nmr_observables.py", 20_000))
    for numbers, (value, error) in zip(found, reference, strict=True):
        assert_agrees(Estimate(*map(float, numbers)), value, 5 * error, error)


def test_conformer_table(run_example, tmp_path):
    assert "ALA2 phi" in run_example("conformer_table.py", 20_000, DIPEPTIDE)
    rows = list(csv.DictReader((tmp_path / "conformers.csv").read_text(encoding="utf-8").splitlines()))
    assert sum(float(row["population"]) for row in rows) == pytest.approx(1)
    assert mdtraj.load(tmp_path / "conformers.pdb").n_frames == len(rows) - 1 >= 3
