"""A spline coupling flow from zuko, in FalconSampler's own coordinates, scored by a Python loop over a Context.

It is given equilibrium frames from a trained FalconSampler, and their cost is not counted. It trains by maximum
likelihood for three quarters of `seconds`, and draws for the rest.
"""

import math
import time

import numpy as np
import torch
import zuko
from energies import loop, make_context
from openmm import unit
from reference import step_time
from rival_falcon import problem_sampler
from rival_problem import Problem, Result, free_energies
from torch import Tensor, nn
from zuko.flows.spline import CircularRQSTransform

from openmmfalcon.inference.weights import ess_fraction
from openmmfalcon.model.warp import torsion_features

_FRAMES, _TRAINING_SHARE = 100_000, 0.75
_BATCH, _RATE, _BINS, _WIDTHS = 256, 5e-3, 12, (64, 64)


class SplineFlow(nn.Module):
    """Circular spline couplings for the torsions. Given those, a shift and affine couplings for the rest."""

    def __init__(self, soft: int, stiff: int) -> None:
        super().__init__()
        spline = {"univariate": CircularRQSTransform, "shapes": [(_BINS,), (_BINS,), (_BINS - 1,)]}
        network = {"hidden_features": _WIDTHS, "activation": nn.SiLU}
        self.soft = zuko.flows.NICE(soft, transforms=4, **spline, **network)
        self.soft.base = zuko.flows.NCSF(soft).base
        self.shift = zuko.nn.MLP(6 * soft, 2 * stiff, **network)
        self.stiff = zuko.flows.NICE(stiff, 6 * soft, transforms=2, **network)
        for last in (self.shift[-1], *(each.hyper[-1] for each in self.stiff.transform.transforms)):
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)

    def log_density(self, torsions: Tensor, whitened: Tensor) -> Tensor:
        context, mean, log_width = self._given(torsions)
        log_stiff = self.stiff(context).log_prob((whitened - mean) / log_width.exp()) - log_width.sum(1)
        return self.soft().log_prob(torsions) + log_stiff

    def draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        torsions, log_soft = self.soft().rsample_and_log_prob((count,))
        context, mean, log_width = self._given(torsions)
        residuals, log_stiff = self.stiff(context).rsample_and_log_prob()
        return torsions, mean + residuals * log_width.exp(), log_soft + log_stiff - log_width.sum(1)

    def _given(self, torsions: Tensor) -> tuple[Tensor, ...]:
        context = torsion_features(torsions.T).T
        return context, *self.shift(context).chunk(2, 1)


def spline_flow(problem: Problem, seconds: float, seed: int) -> Result:
    teacher = problem_sampler(problem, seed=0, cache=True)
    frames = teacher.sample(2 * _FRAMES).resample(_FRAMES).positions._value
    proposal = teacher._model.proposal
    torsions, coordinates = proposal.measure(frames)
    whitened = proposal.stiff.whiten(coordinates)
    centre, factor = whitened.mean(1, keepdim=True), torch.linalg.cholesky(whitened.cov())
    torch.manual_seed(seed)
    flow = SplineFlow(proposal.n_soft, proposal.n_stiff)
    data = torsions.T.contiguous(), torch.linalg.solve_triangular(factor, whitened - centre, upper=False).T.contiguous()
    _train(flow, data, _TRAINING_SHARE * seconds)

    contexts = [make_context(problem.system, platform) for platform in ("Reference", "CPU")]
    for context in contexts:
        context.setPositions(problem.positions)
    context, started = min(contexts, key=step_time), time.process_time()
    inside, log_weights = [], []
    while (spent := time.process_time() - started) < (1 - _TRAINING_SHARE) * seconds:
        with torch.no_grad():
            torsions, stiff, log_q = flow.draw(2048)
            positions, log_measure = proposal.conformations(torsions.T, centre + factor @ stiff.T)
        valid = log_measure.isfinite().numpy()
        energies = np.full(len(valid), math.inf)
        scores = loop(context, positions.double().numpy()[valid])
        energies[valid] = [each.value_in_unit(unit.kilojoule_per_mole) for each in scores]
        log_weights.append((log_measure - log_q).numpy() - energies / problem.kt)
        inside.append(problem.inside(positions.numpy()))
    joined = np.nan_to_num(np.concatenate(log_weights), nan=-math.inf, neginf=-math.inf)
    return {
        "values": free_energies(np.hstack(inside), joined),
        "seconds": spent,
        "training": _TRAINING_SHARE * seconds,
        "rate": ess_fraction(joined) * len(joined) / spent,
        "ess": ess_fraction(joined),
    }


def _train(flow: SplineFlow, data: tuple[Tensor, Tensor], seconds: float) -> None:
    optimiser = torch.optim.Adam(flow.parameters(), fused=True)
    started = time.process_time()
    while (done := (time.process_time() - started) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = _RATE * min(50 * done, 1 - done)
        rows = torch.randint(_FRAMES, (_BATCH,))
        optimiser.zero_grad()
        flow.log_density(*(part[rows] for part in data)).mean().neg().backward()
        nn.utils.clip_grad_norm_(flow.parameters(), 10.0)
        optimiser.step()
