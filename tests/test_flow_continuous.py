"""The sign of the MeanFlow target and the continuous baseline, on flows that are known exactly."""

import math

import pytest
import torch
from test_flow import seeded
from torch import nn

from openmmfalcon.errors import FalconError
from openmmfalcon.flow import losses
from openmmfalcon.flow.continuous import PATHS, ContinuousFlow, path_matching_loss
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.parameters import uniform_parameter
from openmmfalcon.flow.spaces import Euclidean
from openmmfalcon.training.cartesian_fit import Recipe, descend, learning_rate_share

# The one-dimensional example: 65% of the mass near −1.5, and 35% near +1.5.
MODES = torch.tensor([-1.5, 1.5], dtype=torch.float64)
SHARES = torch.tensor([0.65, 0.35], dtype=torch.float64)
WIDTH = 0.3


def mixture_velocity(x, s):
    """E[x₁ − x₀ | x] on the straight paths, for x of shape (B, 1)."""
    variance = (1 - s) ** 2 + (s * WIDTH) ** 2
    offsets = x - s * MODES
    posterior = (SHARES.log() - offsets**2 / (2 * variance)).softmax(1)
    return (posterior * (MODES + (s * WIDTH**2 - (1 - s)) / variance * offsets)).sum(1, keepdim=True)


def mixture_flow(x, s, t, steps=40):
    """The average velocity, by Runge and Kutta."""
    y, s, h = x, s[:, None], (t - s)[:, None] / steps
    for i in range(steps):
        now = s + i * h
        a = mixture_velocity(y, now)
        b = mixture_velocity(y + h / 2 * a, now + h / 2)
        c = mixture_velocity(y + h / 2 * b, now + h / 2)
        y = y + h / 6 * (a + 2 * b + 2 * c + mixture_velocity(y + h * c, now + h))
    return (y - x) / (steps * h)


def printed_loss(network, x, v, s, t, weights, control):
    """Equation 10 of the FALCON paper, with its minus sign."""
    u, rate = torch.func.jvp(lambda x, s: network(x, s, t), (x, s), (v, torch.ones_like(s)))
    return (u - (v - (t - s)[:, None] * rate).detach()).square().sum(1)


def test_the_true_flow_of_the_example_minimises_our_loss_and_not_the_printed_one():
    x = torch.linspace(-1, 1, 41, dtype=torch.float64)[:, None]
    s, t, ones = (torch.full((41,), value, dtype=torch.float64) for value in (0.4, 0.9, 1))
    offset = torch.zeros_like(x, requires_grad=True)

    def target_of(loss):
        terms = loss(
            lambda *inputs: mixture_flow(*inputs, 16) + offset, x, mixture_velocity(x, 0.4), s, t, ones, 0 * ones
        )
        return mixture_flow(x, s, t, 16) - torch.autograd.grad(terms.sum(), offset)[0] / 2

    u = mixture_flow(x, s, t)
    torch.testing.assert_close(target_of(losses.meanflow_loss), u, atol=1e-3, rtol=0)
    # Some points that are bound for the upper mode would be sent towards the lower one.
    assert ((u > 1) & (target_of(printed_loss) < -1)).any()


class Perceptron(nn.Module):
    def __init__(self, generator):
        super().__init__()
        shapes = [(4, 48), (48, 48), (48, 1)]
        self.layers = nn.ParameterList(uniform_parameter(shape, shape[0] / 3, generator) for shape in shapes)

    def forward(self, x, s, t):
        h = torch.cat([x, (0 * x + s.view(-1, 1)), (0 * x + t.view(-1, 1)), torch.ones_like(x)], 1)
        return ((h @ self.layers[0]).tanh() @ self.layers[1]).tanh() @ self.layers[2]


def test_training_on_the_example_fails_with_the_printed_sign(monkeypatch):
    def mixture(n, generator):
        modes = MODES.float()[SHARES.multinomial(n, True, generator=generator), None]
        return modes + WIDTH * torch.randn(n, 1, generator=generator)

    def distance_after_training():
        generator = seeded()
        flow_map = FlowMap(Euclidean(1), Perceptron(generator))

        def loss(live):
            return losses.falcon_loss(live, mixture(128, generator), generator, objective="meanflow", cycle_weight=0)

        list(descend(flow_map, loss, Recipe(learning_rate=0.02, iterations=500)))
        drawn = flow_map.push(flow_map.space.sample(4000, generator), time_grid(2))
        return (drawn.sort(0).values - mixture(4000, generator).sort(0).values).abs().mean()

    ours = distance_after_training()
    monkeypatch.setattr(losses, "meanflow_loss", printed_loss)
    printed = distance_after_training()
    assert ours < 0.15 and printed > 4 * ours


class Shear(nn.Module):
    """u = 2s A x, so that x(1) = exp(A) x(0) and ln det J = tr A."""

    def __init__(self):
        super().__init__()
        self.matrix = torch.tensor([[-1.0, 0.8], [0.3, 0.4]])

    def forward(self, x, s, t):
        return 2 * s * x @ self.matrix.T

    def with_jacobian(self, x, s, t):
        return self(x, s, t), (2 * s * self.matrix).expand(len(x), 2, 2)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2)])
def test_fixed_step_solvers_converge_at_their_order(solver, order):
    flow, z = ContinuousFlow(FlowMap(Euclidean(2), Shear()), solver), Euclidean(2).sample(20, seeded())
    exact = z @ flow.network.matrix.matrix_exp().T
    coarse, fine = ((flow(z, time_grid(steps))[0] - exact).norm() for steps in (16, 32))
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)
    assert flow.evaluations == 32 * order


@torch.inference_mode()
def test_dopri5_with_the_exact_trace_is_exact_and_hutchinsons_is_right_on_average():
    flow_map, z = FlowMap(Euclidean(2), Shear()), Euclidean(2).sample(4000, seeded())
    flow_map.network.matrix = torch.inference_mode(False)(flow_map.network.matrix.clone)()
    x, log_det, sign = ContinuousFlow(flow_map)(z, time_grid(1))
    torch.testing.assert_close(x, z @ flow_map.network.matrix.matrix_exp().T, atol=1e-3, rtol=0)
    assert (log_det + 0.6).abs().max() < 1e-4 and (sign == 1).all()
    _, noisy, _ = ContinuousFlow(flow_map, trace="hutchinson", generator=seeded(1))(z, time_grid(1))
    assert noisy.std() == pytest.approx(0.8 + 0.3, rel=0.01)
    assert abs(noisy.mean() + 0.6) < 4 * 1.1 / math.sqrt(len(z))


@pytest.mark.parametrize("path", PATHS)
def test_each_path_is_matched_best_by_its_exact_velocity(path):
    """For data of width 2 the path's variance is a² + 4b², and its velocity is x times the slope of its log width."""

    def exact(x, s, t):
        if path == "straight":
            return x * ((5 * s - 1) / ((1 - s) ** 2 + 4 * s**2))[:, None]
        return x * (3 * math.pi / 4 * torch.sin(math.pi * s) / (1 + 3 * torch.sin(math.pi / 2 * s) ** 2))[:, None]

    data = 2 * Euclidean(1).sample(100_000, seeded())
    low, best, high = (
        path_matching_loss(FlowMap(Euclidean(1), lambda *inputs, k=k: k * exact(*inputs)), data, seeded(1), path)
        for k in (0.95, 1, 1.05)
    )
    assert best < min(low, high)


@pytest.mark.parametrize("options", [{"solver": "rk4"}, {"trace": "none"}, {"trace": "hutchinson"}])
def test_bad_options_of_the_baseline_are_refused(options):
    with pytest.raises(FalconError):
        ContinuousFlow(FlowMap(Euclidean(2), Shear()), **options)


def test_the_schedule_warms_up_and_falls_as_a_cosine():
    shares = [learning_rate_share(done) for done in (0, 0.025, 0.05, 0.525, 1)]
    assert shares == pytest.approx([0, 0.5, 1, 0.5, 0])
