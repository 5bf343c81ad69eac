"""The race's arithmetic, against exact answers."""

import math

import numpy as np
import pytest
import torch
from rival_dynamics import _unbiasing
from rival_flow import SplineFlow
from rival_problem import Problem, free_energies
from rival_problems import PROBLEMS
from rival_table import print_results


def test_metadynamics_frames_are_reweighted_whatever_the_bias_has_gained():
    factor, grid = 8.0, np.linspace(-math.pi, math.pi, 201)
    angles = np.random.default_rng(0).uniform(-math.pi, math.pi, (50, 2))
    surfaces = np.broadcast_to([3 * np.cos(grid), np.sin(grid)], (50, 2, 201))
    bias = -(1 - 1 / factor) * (3 * np.cos(angles[:, 0]) + np.sin(angles[:, 1]))
    log_weights = _unbiasing(angles, surfaces - np.arange(50)[:, None, None], factor)
    assert np.ptp(log_weights - bias) < 2e-3


def test_a_state_that_was_never_seen_has_no_free_energy():
    inside = np.array([[True, False, False], [False, False, False]])
    assert free_energies(inside, np.log([1, 2, 3])) == pytest.approx([math.log(5), math.inf])


def test_the_spline_flow_draws_from_its_own_density():
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        flow = SplineFlow(3, 4)
        for parameter in flow.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        torsions, stiff, log_q = flow.draw(100)
        torch.testing.assert_close(flow.log_density(torsions, stiff), log_q, rtol=0, atol=1e-3)


def test_dynamics_starts_from_an_extended_chain():
    problem = PROBLEMS["ace_ala_nme"]()
    assert not problem.inside(problem.positions[None]).any()


def test_times_are_extrapolated_from_the_scatter_of_the_repeats(tmp_path, capsys):
    problem = Problem(None, None, None, 300.0, PROBLEMS["dimethoxyethane"]().states, goals=(0.1,))
    for seed, sign in enumerate((-1, 0, 1)):
        np.savez(tmp_path / f"m.ours.{seed}.npz", values=[[1 + 0.2 * sign]], seconds=[1.0], training=6.0)
        np.savez(tmp_path / f"m.slow.{seed}.npz", values=[1 + 0.5 * sign], seconds=20.0)
        np.savez(tmp_path / f"m.stuck.{seed}.npz", values=[math.inf if seed else 1], seconds=20.0)
    print_results(tmp_path, {"m": problem}, ["ours", "slow", "stuck", "absent"])
    # Ours scatters by twice the goal, so its draws count four times.
    assert "| 0.1 | 10 | 500 (50×) | no answer | not run |" in capsys.readouterr().out
    np.savez(tmp_path / "m.ours.3.npz", values=[[math.nan]], seconds=[1.0], training=6.0)
    print_results(tmp_path, {"m": problem}, ["ours", "slow"])
    assert "| 13, 1 of 4 refused | 500 (38×) |" in capsys.readouterr().out
