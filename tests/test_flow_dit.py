"""The diffusion transformer, its space and its Jacobian."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_flow import autograd_jacobian, seeded, through_torchscript

from openmmfalcon.flow.dit import DiT
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.preimages import preimage
from openmmfalcon.flow.spaces import CentredPoints, Euclidean, randomly_rotated


def random_map(n_points, width=16, blocks=2, heads=2, strength=0.2):
    """A float64 map in which every parameter matters."""
    generator = seeded()
    flow_map = FlowMap(Euclidean(3 * n_points - 3), DiT(n_points, width, blocks, heads, 8, generator)).double()
    for parameter in flow_map.requires_grad_(False).parameters():
        parameter += strength * torch.randn(parameter.shape, generator=generator)
    return flow_map


@pytest.mark.parametrize("n", [2, 3, 22])
def test_centred_coordinates_are_orthonormal_and_ignore_translation(n):
    centred, points = CentredPoints(n), torch.randn(5, n, 3, generator=seeded())
    x, expected = centred.coordinates(points), points - points.mean(1, keepdim=True)
    torch.testing.assert_close(centred(x), expected)
    torch.testing.assert_close(x.square().sum(1), expected.square().sum((1, 2)))


def test_random_rotations_are_proper_and_uniform():
    n = 20_000
    rotations = randomly_rotated(torch.eye(3).flatten().repeat(n, 1), seeded()).view(n, 3, 3)
    torch.testing.assert_close(rotations @ rotations.mT, torch.eye(3).expand(n, 3, 3))
    torch.testing.assert_close(rotations.det(), torch.ones(n))
    # Every entry of a uniform rotation is uniform on [−1, 1].
    assert rotations.mean(0).abs().max() < 4 * math.sqrt(1 / 3 / n)
    assert (rotations.square().mean(0) - 1 / 3).abs().max() < 4 * math.sqrt(4 / 45 / n)


def test_a_new_network_is_zero_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    u, jacobian = DiT(3, 8, 2, 2, 8, seeded()).with_jacobian(torch.ones(4, 6), torch.tensor(0.0), torch.tensor(1.0))
    assert not u.any() and not jacobian.any()
    assert torch.equal(torch.get_rng_state(), before)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 6), st.integers(3, 8), st.integers(1, 4), st.integers(1, 3), st.sampled_from([(), (5,)]))
def test_jacobian_matches_autograd(n_points, head_width, blocks, heads, time_shape):
    network = random_map(n_points, head_width * heads, blocks, heads).network
    x = Euclidean(3 * n_points - 3).sample(5, seeded()).double()
    s, t = torch.rand(2, *time_shape, generator=seeded(1))
    u, jacobian = network.with_jacobian(x, s, t)
    torch.testing.assert_close(u, network(x, s, t))
    torch.testing.assert_close(jacobian, autograd_jacobian(lambda y: network(y, s, t), x))


@pytest.mark.parametrize(("n_points", "width", "rows"), [(6, 64, 100), (12, 32, 45)], ids=["layers", "token matrices"])
def test_single_precision_jacobian_in_several_chunks(n_points, width, rows):
    exact, single = (random_map(n_points, width, 3, strength=0.05).network for _ in range(2))
    assert rows > 2 * single._rows_on_cpu
    x, (s, t) = Euclidean(3 * n_points - 3).sample(rows, seeded()), torch.rand(2, rows, generator=seeded(1))
    some = slice(None, None, 11)
    expected = autograd_jacobian(lambda y: exact(y, s[some], t[some]), x[some].double())
    torch.testing.assert_close(single.float().with_jacobian(x, s, t)[1][some], expected.float())


def test_the_scripted_map_is_the_same():
    flow_map, z, times = random_map(3, blocks=3), Euclidean(6).sample(9, seeded()).double(), time_grid(3, "edm")
    torch.testing.assert_close(through_torchscript(flow_map)(z, times), flow_map(z, times))


def test_the_displacement_is_bounded():
    network, x = random_map(4).network, Euclidean(9).sample(100, seeded()).double()
    near, far = (network(size * x, torch.tensor(0.0), torch.tensor(1.0)).abs().max() for size in (1, 1e9))
    assert far < 2 * near


def test_signed_weights_are_exact_on_a_folded_map_and_absolute_ones_are_not():
    flow_map, axis = random_map(2, 8, 1, strength=0.1), torch.linspace(-8, 8, 40, dtype=torch.float64)
    flow_map.network.rescale(8)
    x, log_abs_det, sign = flow_map(torch.cartesian_prod(axis, axis, axis), time_grid(1))
    sizes = (flow_map.space.log_density(x) + log_abs_det).exp() * (axis[1] - axis[0]) ** 3
    assert (sign * sizes).sum().item() == pytest.approx(1, abs=2e-3)
    assert sizes.sum() > 1.5


def test_newton_undoes_jumps_that_the_reversed_ones_do_not():
    flow_map, times = random_map(3, strength=0.15).float(), time_grid(4)
    z = flow_map.space.sample(200, seeded())
    assert flow_map.round_trip_error(z, times).mean() > 0.1
    assert (preimage(flow_map, flow_map.push(z, times), times) - z).abs().max() < 1e-3
