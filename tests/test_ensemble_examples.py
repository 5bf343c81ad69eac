import math
import re

from openmm import app


def assert_prints(output, label, expected, expected_error, largest_error):
    value, error = map(float, re.search(rf"{label}: (-?[\d.]+)\D+± ([\d.]+) kJ/mol", output).groups())
    assert error < largest_error
    assert abs(value - expected) < 4 * math.hypot(error, expected_error)


def test_the_hydration_free_energy_is_that_of_two_separate_samplers(run_example):
    assert_prints(run_example("hydration_free_energy.py"), "hydration free energy", -46.697, 0.004, 0.15)


def test_the_strain_is_that_of_a_sampler_of_the_restrained_system(run_example):
    assert_prints(run_example("strain_free_energy.py"), "strain free energy", 10.269, 0.003, 0.15)


def test_draws_start_runs_in_explicit_water(run_example, tmp_path):
    assert "weights do not carry over" in run_example("explicit_water.py", 1, 5)
    solvated = app.PDBFile(str(tmp_path / "solvated_0.pdb")).topology
    assert [residue.name for residue in solvated.residues()][:4] == ["ACE", "ALA", "NME", "HOH"]
