"""The losses against exactly known flows, and fitting against exactly known densities."""

import math

import pytest
import torch

from openmmfalcon.errors import FalconError
from openmmfalcon.flow import losses
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.networks import TorusNetwork
from openmmfalcon.flow.spaces import Torus
from openmmfalcon.training.flow_fit import fit_flow_map

# Forward-mode differentiation scripts some of torch's own functions.


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def sine_flow(x, s, t):
    """The average velocity of dx/dτ = 2τ sin x, along which tan(x / 2) grows as exp τ²."""
    s, t = s[:, None], t[:, None]
    return (2 * torch.atan(torch.tan(x / 2) * torch.exp(t * t - s * s)) - x) / (t - s)


@pytest.fixture
def on_sine_flow(generator):
    x = Torus(2).sample(200, generator).double()
    s, t = (times.double() for times in losses.sample_time_pairs(200, generator))
    return x, s, t, 2 * torch.rand(200, generator=generator, dtype=torch.float64)


def test_time_pairs_are_ordered_with_uniform_lengths(generator):
    s, t = losses.sample_time_pairs(10_000, generator)
    assert ((s >= 0) & (s <= t) & (t <= 1)).all()
    assert abs((t - s).mean() - 0.5) < 4 / math.sqrt(12 * 10_000)


def test_the_exact_flow_satisfies_the_meanflow_identity(on_sine_flow):
    x, s, t, weights = on_sine_flow
    offset = torch.zeros_like(x, requires_grad=True)
    v = 2 * s[:, None] * x.sin()
    loss = losses.meanflow_loss(lambda *inputs: sine_flow(*inputs) + offset, x, v, s, t, weights, 0 * weights)
    (residual,) = torch.autograd.grad(loss.sum(), offset)
    assert residual.abs().max() < 1e-9
    # With the opposite sign the residual would be twice this difference.
    assert (sine_flow(x, s, t) - v).abs().mean() > 0.1


@pytest.mark.parametrize("loss", [losses.additive_loss, losses.cycle_loss])
def test_only_a_true_flow_is_additive_and_reversible(loss, on_sine_flow):
    x, s, t, weights = on_sine_flow

    def euler(x, s, t):
        return 2 * s[:, None] * x.sin()

    assert loss(sine_flow, x, s, t, sine_flow(x, s, t), weights).max() < 1e-18
    assert loss(euler, x, s, t, euler(x, s, t), weights).mean() > 0.05


def test_the_control_removes_noise_and_keeps_the_gradient(generator):
    """For w = 1 + a cos x₁ and u = θ sin x at s = 1/2, the gradient at θ = 0 is −2 E[w v sin x] = 4a / π."""
    n, a, torus = 200_000, 0.2, Torus(1)
    data, s = torus.sample(n, generator), torch.full((n,), 0.5)
    x, v = (pair[0] for pair in losses.sample_paths(torus, data, s, generator))
    errors = []
    for control in (torch.zeros(n), torch.ones(n)):
        theta = torch.zeros(n, 1, requires_grad=True)
        u = theta * x.sin()
        loss = losses.flow_matching_loss(lambda *_, u=u: u, x, v, s, 1 + a * data[:, 0].cos(), control)
        (gradients,) = torch.autograd.grad(loss.sum(), theta)
        errors.append(gradients.std() / math.sqrt(n))
        assert abs(gradients.mean() - 4 * a / math.pi) < 4 * errors[-1] < 0.03
    assert errors[1] < errors[0] / 5


def new_map(dimension, generator):
    return FlowMap(Torus(dimension), TorusNetwork(dimension, 32, 2, 2, generator))


def fitted(log_target, dimension, generator, *, noise=0.0, n=50_000, **options):
    flow_map = new_map(dimension, generator)
    points = flow_map.space.sample(n, generator)
    weights = (log_target(points) + noise * torch.randn(n, generator=generator)).exp()
    fit_flow_map(flow_map, points, weights / weights.mean(), generator=generator, **options)
    return flow_map


@torch.no_grad()
def signed_weights(flow_map, log_target, steps, generator):
    x, log_abs_det, sign = flow_map(flow_map.space.sample(20_000, generator), time_grid(steps))
    return sign * (log_target(x) + log_abs_det).exp()


def ess(weights):
    return weights.mean() ** 2 / weights.square().mean()


@pytest.mark.parametrize("objective", losses.OBJECTIVES)
def test_each_objective_learns_a_known_density(objective, generator):
    def log_target(x):  # uniform draws have an ESS of 0.39
        return 1.5 * torch.cos(x[:, 0] - x[:, 1]) + torch.sin(x[:, 1])

    shares = []
    flow_map = fitted(log_target, 2, generator, iterations=400, objective=objective, on_progress=shares.append)
    weights = signed_weights(flow_map, log_target, 2, generator)
    exact = torch.special.i0(torch.tensor([1.5, 1.0])).prod()
    assert ess(weights) > 0.9 and weights.min() > 0
    assert abs(weights.mean() - exact) < 4 * weights.std() / math.sqrt(len(weights)) < 0.01 * exact
    assert shares == sorted(shares) and shares[-1] == 1


def test_weak_couplings_are_found_under_noisy_weights(generator):
    def log_target(x):  # uniform draws have an ESS of 0.78
        return 0.25 * torch.cos(x - x.roll(1, 1)).sum(1)

    flow_map = fitted(log_target, 8, generator, noise=0.5, iterations=300)
    assert ess(signed_weights(flow_map, log_target, 1, generator)) > 0.93


def test_pure_noise_leaves_the_map_near_the_identity(generator):
    def log_target(x):
        return torch.zeros(len(x))

    flow_map = fitted(log_target, 8, generator, noise=1.0, n=10_000, iterations=300)
    assert ess(signed_weights(flow_map, log_target, 2, generator)) > 0.98


def test_an_unknown_objective_is_refused(generator):
    with pytest.raises(FalconError, match="additive, meanflow"):
        losses.falcon_loss(new_map(1, generator), torch.zeros(4, 1), generator, objective="shortcut")
