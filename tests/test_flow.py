"""Spaces, grids, the network's Jacobian and the jump loop."""

import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from openmmfalcon.errors import FalconError
from openmmfalcon.flow.grids import GRID_KINDS, time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.networks import TorusNetwork
from openmmfalcon.flow.spaces import Torus


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def random_map(dimension, width=16, depth=2, harmonics=2, strength=0.3, seed=0):
    """A float64 map in which every parameter matters."""
    generator = seeded(seed)
    flow_map = FlowMap(Torus(dimension), TorusNetwork(dimension, width, depth, harmonics, generator)).double()
    for parameter in flow_map.requires_grad_(False).parameters():
        parameter += strength * torch.randn(parameter.shape, generator=generator)
    return flow_map


def autograd_jacobian(function, x):
    return torch.autograd.functional.jacobian(lambda y: function(y).sum(0), x).transpose(0, 1)


def test_torus_displacement_is_the_shortest():
    torus = Torus(3)
    start, end = 5 * torus.sample(1000, seeded(1)), 5 * torus.sample(1000, seeded(2))
    shortest = torch.angle(torch.polar(torch.ones_like(start), end - start))
    torch.testing.assert_close(torus.displacement(start, end), shortest)


def test_mirrored_draws_have_the_opposite_displacement():
    torus = Torus(3)
    z, data = torus.sample(1000, seeded(1)), torus.sample(1000, seeded(2))
    torch.testing.assert_close(torus.displacement(torus.mirror(z, data), data), -torus.displacement(z, data))


@pytest.mark.parametrize("kind", GRID_KINDS)
@pytest.mark.parametrize("steps", [1, 2, 7, 64])
def test_grids_rise_from_zero_to_one(kind, steps):
    times = time_grid(steps, kind)
    assert (len(times), times[0], times[-1]) == (steps + 1, 0, 1)
    assert (times.diff() > 0).all()


@pytest.mark.parametrize(
    ("kind", "inner"),
    [
        ("uniform", [0.25, 0.5, 0.75]),
        ("edm", [0.698, 0.929, 0.989]),  # the FALCON paper's four-step grid
        ("cosine", [0.383, 0.707, 0.924]),
        ("geometric", [0.823, 0.969, 0.995]),
        ("chebyshev", [0.146, 0.5, 0.854]),
    ],
)
def test_four_step_grids(kind, inner):
    assert time_grid(4, kind)[1:-1].tolist() == pytest.approx(inner, abs=5e-4)


@pytest.mark.parametrize(("steps", "kind"), [(0, "uniform"), (2.5, "uniform"), (True, "uniform"), (4, "linear")])
def test_bad_grids_are_refused(steps, kind):
    with pytest.raises(FalconError):
        time_grid(steps, kind)


@pytest.mark.parametrize("dimension", [0, 1, 4])
def test_a_new_map_is_the_identity_and_leaves_the_global_generator_alone(dimension):
    before = torch.get_rng_state()
    flow_map = FlowMap(Torus(dimension), TorusNetwork(dimension, 8, 2, 2, seeded()))
    z = flow_map.space.sample(5, seeded())
    x, log_abs_det, sign = flow_map(z, time_grid(3))
    assert torch.equal(x, z) and torch.equal(flow_map.push(z, time_grid(3)), z)
    assert log_abs_det.tolist() == [0] * 5 and sign.tolist() == [1] * 5
    assert torch.equal(torch.get_rng_state(), before)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 20), st.integers(1, 3), st.integers(1, 4), st.sampled_from([(), (7,)]))
def test_jacobian_matches_autograd(dimension, width, depth, harmonics, time_shape):
    network = random_map(dimension, width, depth, harmonics).network
    x = Torus(dimension).sample(7, seeded()).double()
    s, t = torch.rand(2, *time_shape, generator=seeded(1))
    u, jacobian = network.with_jacobian(x, s, t)
    torch.testing.assert_close(u, network(x + 2 * math.pi, s, t))
    torch.testing.assert_close(jacobian, autograd_jacobian(lambda y: network(y, s, t), x))


def test_jacobian_of_a_batch_too_large_for_the_cache():
    network = random_map(8, width=128, strength=0.1).network
    x = Torus(8).sample(700, seeded()).double()
    s, t = torch.rand(2, 700, generator=seeded(1))
    torch.testing.assert_close(network.with_jacobian(x, s, t)[1], autograd_jacobian(lambda y: network(y, s, t), x))


def through_torchscript(module):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    file.seek(0)
    return torch.jit.load(file)


@pytest.mark.parametrize("prepare", [lambda module: module, through_torchscript], ids=["eager", "scripted"])
def test_signed_determinant_of_a_folded_map_matches_autograd(prepare):
    flow_map, times = random_map(3), time_grid(3, "cosine").double()
    z = flow_map.space.sample(200, seeded()).double()
    expected = torch.linalg.det(autograd_jacobian(lambda y: flow_map.push(y, times), z))
    assert (expected < 0).sum() > 20 and (expected > 0).sum() > 20

    prepared = prepare(flow_map)
    x, log_abs_det, sign = prepared(z, times)
    torch.testing.assert_close(sign * log_abs_det.exp(), expected)
    torch.testing.assert_close(x, prepared.push(z, times))
    torch.testing.assert_close(prepared.round_trip_error(z, times), flow_map.round_trip_error(z, times))
    assert x.abs().max() <= math.pi


def test_signed_weights_are_exact_on_a_folded_map_and_absolute_ones_are_not():
    flow_map = random_map(2, strength=0.17)
    axis = torch.arange(200, dtype=torch.float64) * (2 * math.pi / 200)
    z = torch.cartesian_prod(axis, axis)
    x, log_abs_det, sign = flow_map(z, time_grid(1))
    sizes = (1.5 * torch.cos(x[:, 0] - 2 * x[:, 1]) + log_abs_det - flow_map.space.log_density(z)).exp()
    exact = (2 * math.pi) ** 2 * torch.special.i0(torch.tensor(1.5, dtype=torch.float64)).item()
    assert (sign * sizes).mean().item() == pytest.approx(exact, rel=1e-6)
    assert sizes.mean() > 1.1 * exact


def test_round_trip_error_of_a_drift_that_is_not_undone():
    flow_map = FlowMap(Torus(2), lambda x, s, t: torch.tensor([3.0, 4.0]) * (1.0 if t > s else 0.9))
    error = flow_map.round_trip_error(flow_map.space.sample(50, seeded()), time_grid(2))
    torch.testing.assert_close(error, torch.full((50,), 0.5))
