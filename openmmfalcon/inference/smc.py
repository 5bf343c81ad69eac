"""Sequential Monte Carlo from the proposal to the target, in the model's latent space.

The latent point is the model's normal noise, and the tempered densities are N(noise) |w|^β. Between temperatures,
particles are reweighted, resampled within independent populations, and moved by two Metropolis-corrected moves:

- Hamiltonian dynamics of the stiff noise at fixed torsions, which needs forces but no flow-map Jacobian;
- a step of the soft noise, after which the sign of the determinant is computed again.

A pilot run that is thrown away fixes the temperatures and step sizes, so the estimate of Z stays unbiased.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.diagnostics import HEAVY_WEIGHTS
from openmmfalcon.inference.importance import Batch, batch_size, collect
from openmmfalcon.inference.moves import accepts, glide, refreshed
from openmmfalcon.inference.target import Target, finite_or_zero_weight
from openmmfalcon.inference.weights import Draws, longest_step, scaled_weights, systematic_resample
from openmmfalcon.inference.workers import Workers, torch_generator

_FEWEST_POPULATIONS = 64
_LARGEST_POPULATION = 256
_PILOT_SIZE = 1024
# The pilot lowers the temperature as far as keeps this share of the ESS.
_KEPT_ESS = 0.9
_SHORTEST_STEP, _LONGEST_STEP = 0.02, 0.5
_LEAST_PLAIN_ESS = 0.1
_STIFF_ACCEPTANCE, _SOFT_ACCEPTANCE = 0.8, 0.35


@dataclass(frozen=True)
class Stage:
    """A temperature, and the angles by which the moves there turn the stiff and the soft noise."""

    beta: float
    stiff_angle: float
    soft_angle: float


class _Particles(NamedTuple):
    """With the batch last. `log_w` is ln |w|."""

    soft_noise: Tensor
    stiff_noise: Tensor
    torsions: Tensor
    log_q_soft: Tensor
    signs: Tensor
    log_w: Tensor


class _Run:
    """A batch of particles on its way from the proposal to the target."""

    def __init__(self, target: Target, times: Tensor, count: int, seed: np.random.SeedSequence) -> None:
        self._target, self._times = target, times
        self._generator, self._rng = torch_generator(seed), np.random.default_rng(seed)
        soft_noise = torch.randn(target.proposal.n_soft, count, generator=self._generator, dtype=torch.float32)
        self.particles = self._weighed(soft_noise, target.stiff_noise(count, self._generator))

    def resample(self, log_weights: np.ndarray) -> np.ndarray:
        """Resample within each row of `log_weights` (populations, size). Returns the new, equal log weights."""
        size = log_weights.shape[1]
        rows = np.arange(log_weights.size).reshape(log_weights.shape)
        for population, logs in zip(rows, log_weights, strict=True):
            if logs.max() > -np.inf:
                population[:] = population[systematic_resample(scaled_weights(logs), size, self._rng)]
        chosen = torch.from_numpy(rows.ravel())
        self.particles = _Particles._make(field.index_select(-1, chosen) for field in self.particles)
        return np.repeat(np.logaddexp.reduce(log_weights, 1, keepdims=True) - math.log(size), size, 1)

    def move_soft(self, beta: float, angle: float) -> float:
        """Returns the share that was accepted."""
        old = self.particles
        new = self._weighed(refreshed(old.soft_noise, angle, self._generator), old.stiff_noise)
        return self._accept(new, beta * (new.log_w - old.log_w))

    def move_stiff(self, beta: float, angle: float) -> float:
        """Returns the share that was accepted."""
        old, stiff = self.particles, self._target.proposal.stiff
        whitened, _ = stiff(old.stiff_noise, stiff.condition(old.torsions))
        end = glide(self._target, self._target.score(old.torsions, whitened), beta, angle, self._generator)
        return self._accept(old._replace(stiff_noise=end.noise, log_w=end.log_w - old.log_q_soft), end.log_ratio)

    def _weighed(self, soft_noise: Tensor, stiff_noise: Tensor) -> _Particles:
        torsions, log_q, signs = self._target.proposal.torsions(soft_noise.T, self._times)
        log_w = finite_or_zero_weight(self._target.complete(torsions, stiff_noise)[1] - log_q)
        return _Particles(soft_noise, stiff_noise, torsions, log_q, signs, log_w)

    def _accept(self, new: _Particles, log_ratio: Tensor) -> float:
        accepted = accepts(log_ratio, self._generator)
        self.particles = _Particles._make(a.where(accepted, b) for a, b in zip(new, self.particles, strict=True))
        return float(accepted.float().mean())


def is_needed(plain_ess: float, uncovered: float) -> bool:
    """Whether plain weights are too uneven, from a pilot's ESS fraction and the coverage check's heaviest share."""
    # 1 / ESS is the mean weight under the target, and a pilot is too short to see the heaviest weights' part in it.
    return plain_ess / (1 + plain_ess * uncovered * 3 * HEAVY_WEIGHTS[-1]) < _LEAST_PLAIN_ESS


def plan(target: Target, times: Tensor, seed: np.random.SeedSequence) -> list[Stage]:
    """Tune the stages on a pilot run."""

    @torch.no_grad()
    def pilot() -> list[Stage]:
        run = _Run(target, times, min(_PILOT_SIZE, batch_size(target)), seed)
        stages: list[Stage] = []
        beta, stiff_angle, soft_angle = 0.0, 0.6, 0.5
        while beta < 1:
            log_w = run.particles.log_w.numpy()
            step = min(longest_step(log_w, _KEPT_ESS, _SHORTEST_STEP, _LONGEST_STEP), 1 - beta)
            run.resample(step * log_w[None])
            beta = 1.0 if step == 1 - beta else beta + step
            for _ in range(2):
                stiff_angle = _tuned(stiff_angle, run.move_stiff(beta, stiff_angle) - _STIFF_ACCEPTANCE)
                soft_angle = _tuned(soft_angle, run.move_soft(beta, soft_angle) - _SOFT_ACCEPTANCE)
            stages.append(Stage(beta, stiff_angle, soft_angle))
        return stages

    with Workers(1) as workers:
        return workers.run(pilot)[0]


def refine(
    target: Target,
    n: int,
    times: Tensor,
    stages: list[Stage],
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
) -> Draws:
    """`n` draws in independent populations, whose labels are the draws' families."""
    size = min(2 ** int(math.log2(max(n / _FEWEST_POPULATIONS, 1))), _LARGEST_POPULATION, batch_size(target))

    @torch.no_grad()
    def temper(count: int, stream: np.random.SeedSequence) -> Batch:
        populations = math.ceil(count / size)
        run = _Run(target, times, populations * size, stream)
        log_weights, beta = np.zeros((populations, size)), 0.0
        for stage in stages:
            increment = (stage.beta - beta) * run.particles.log_w.numpy().reshape(log_weights.shape)
            log_weights, beta = run.resample(log_weights + increment), stage.beta
            run.move_soft(beta, stage.soft_angle)
            run.move_stiff(beta, stage.stiff_angle)
        # A random part of the last population is as unbiased as the whole of it.
        rows = np.arange(populations * size)
        np.random.default_rng(stream.spawn(1)[0]).shuffle(rows[-size:])
        rows = rows[:count]
        final = _Particles._make(field[..., rows] for field in run.particles)
        positions, _ = target.proposal.completed(final.torsions, final.stiff_noise)
        energies = target.scorer.energies(positions, threads=1)
        return Batch(positions, energies, torch.from_numpy(log_weights.ravel()[rows]), final.signs)

    return collect(target, n, temper, seed, on_progress, families=np.arange(n) // size)


def _tuned(angle: float, surplus: float) -> float:
    return min(angle * math.exp(1.5 * surplus), math.pi / 2)
