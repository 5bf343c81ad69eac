"""The continuous flow that few-step maps are compared with: dx/ds = u(x, s, s), from the same networks.

For benchmarks only. A fixed step or a stochastic trace biases the weights, so `FalconSampler` never uses this.
"""

import math

import torch
from torch import Tensor, nn

from openmmfalcon.arguments import check_choice
from openmmfalcon.errors import FalconError
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.losses import flow_matching_loss, sample_paths
from openmmfalcon.optional import import_optional

PATHS = ("straight", "variance-preserving")
SOLVERS = ("euler", "midpoint", "dopri5")
TRACES = ("exact", "hutchinson")


def path_matching_loss(flow_map: FlowMap, data: Tensor, generator: torch.Generator, path: str = "straight") -> Tensor:
    """Conditional flow matching (Lipman et al. 2023), per coordinate and up to a constant.

    The straight path is (1 − s) x₀ + s x₁. The variance-preserving one, for a normal base, is
    cos(πs/2) x₀ + sin(πs/2) x₁.
    """
    check_choice(path, "path", PATHS)
    s = torch.rand(len(data), generator=generator, dtype=data.dtype, device=data.device)
    x, v = sample_paths(flow_map.space, data, s, generator)
    if path == "variance-preserving":
        noise, cos, sin = data - v, torch.cos(math.pi / 2 * s)[:, None], torch.sin(math.pi / 2 * s)[:, None]
        x, v = cos * noise + sin * data, math.pi / 2 * (cos * data - sin * noise)
    s, weights = s.repeat(2), data.new_ones(2 * len(data))
    terms = flow_matching_loss(flow_map.network, x.flatten(0, 1), v.flatten(0, 1), s, weights, 0 * weights)
    return terms.mean() / data.shape[1]


class ContinuousFlow(nn.Module):
    """Integrates ln det J = ∫ tr(∂u/∂x) ds along with x. It is called as a `FlowMap` is, and can take one's place.

    "euler" and "midpoint" step along the times that they are given; "dopri5" uses only the first and the last.
    "hutchinson" estimates the trace as εᵀ(∂u/∂x)ε, with one vector of signs from `generator` for each trajectory.

    Attributes:
        evaluations: How often the latest call evaluated the network.
    """

    def __init__(
        self,
        flow_map: FlowMap,
        solver: str = "dopri5",
        trace: str = "exact",
        tolerance: float = 1e-5,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_choice(solver, "solver", SOLVERS)
        check_choice(trace, "trace", TRACES)
        if trace == "hutchinson" and generator is None:
            raise FalconError("Hutchinson's trace is random. Pass a generator on the network's device.")
        self.space, self.network = flow_map.space, flow_map.network
        self._solver, self._trace, self._tolerance, self._generator = solver, trace, tolerance, generator
        self.evaluations = 0

    @torch.no_grad()
    def forward(self, z: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The image (B, d) of `z`, with ln det J (B,) and its sign (B,), which is +1."""
        odeint = import_optional("torchdiffeq", "benchmarks", "A continuous flow").odeint
        probe = None if self._trace == "exact" else 2 * torch.empty_like(z).bernoulli_(generator=self._generator) - 1
        evaluations = 0

        def rates(s: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            nonlocal evaluations
            evaluations += 1
            return self._exact(state[0], s) if probe is None else self._estimated(state[0], s, probe)

        x, log_det = odeint(
            rates,
            (z, z.new_zeros(len(z))),
            times[[0, -1]] if self._solver == "dopri5" else times,
            method=self._solver,
            rtol=self._tolerance,
            atol=self._tolerance,
        )
        self.evaluations = evaluations
        return self.space.wrap(x[-1]), log_det[-1], z.new_ones(len(z))

    def _exact(self, x: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        u, jacobian = self.network.with_jacobian(x, s, s)
        return u, jacobian.diagonal(0, 1, 2).sum(1)

    def _estimated(self, x: Tensor, s: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            x, s, probe = x.clone().requires_grad_(), s.clone(), probe.clone()
            u = self.network(x, s, s)
            (pulled,) = torch.autograd.grad((u * probe).sum(), x)
        return u.detach(), (pulled * probe).sum(1)
