"""Batches of SMC particles in the model's latent space, with moves that keep the density N(noise) |w|^β."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference import columns
from openmmfalcon.inference.moves import accepts, glide_noise, refreshed
from openmmfalcon.inference.target import Target, finite_or_zero_weight
from openmmfalcon.inference.weights import resample_populations
from openmmfalcon.model.proposal import Proposal


class _State(NamedTuple):
    """With the batch last. `image` is what the flow map makes of `flow_noise`, and `log_w` is ln |w|."""

    flow_noise: Tensor
    stiff_noise: Tensor
    image: Tensor
    log_q_image: Tensor
    signs: Tensor
    log_w: Tensor


class Particles:
    """For any proposal: all of its noise goes through the flow map, and the image is the positions."""

    def __init__(self, target: Target, times: Tensor, count: int, seed: np.random.SeedSequence) -> None:
        self._target, self._times = target, times
        self._generator, self._rng = target.generator(seed), np.random.default_rng(seed)
        self.state = self._weighed(*(target.normal(size, count, self._generator) for size in self._noise_sizes()))

    @staticmethod
    def drawn(target: Target, times: Tensor, count: int, seed: np.random.SeedSequence) -> "Particles":
        """`count` draws of the proposal, with the best moves that it allows."""
        kind = _InternalParticles if isinstance(target.proposal, Proposal) else Particles
        return kind(target, times, count, seed)

    def resample(self, log_weights: np.ndarray) -> np.ndarray:
        """Resample within each row of `log_weights` (populations, size). Returns the new, equal log weights."""
        rows, log_weights = resample_populations(log_weights, self._rng)
        self.keep(rows)
        return log_weights

    def keep(self, rows: np.ndarray) -> None:
        chosen = torch.as_tensor(rows, device=self.state.signs.device)
        self.state = columns.take(self.state, chosen)

    def move_flow(self, beta: float, angle: float) -> float:
        """Turn the flow map's noise by `angle`, which may change the sign. Returns the share that was accepted."""
        old = self.state
        new = self._weighed(refreshed(old.flow_noise, angle, self._generator), old.stiff_noise)
        return self._accept(new, beta * (new.log_w - old.log_w))

    def move_stiff(self, beta: float, angle: float) -> float:
        """As `move_flow`, for the noise that does not go through the flow map. There is none here."""
        return 1.0

    def positions(self) -> Tensor:
        """(B, N, 3)."""
        return self.state.image.permute(2, 0, 1).contiguous()

    def _noise_sizes(self) -> tuple[int, int]:
        return self._target.proposal.n_noise, 0

    def _weighed(self, flow_noise: Tensor, stiff_noise: Tensor) -> _State:
        target = self._target
        positions, log_q, signs = target.proposal(flow_noise.T, self._times)
        log_w = finite_or_zero_weight(-target.scorer.energies(positions, threads=1, exact=False) / target.kt - log_q)
        return _State(flow_noise, stiff_noise, positions.permute(1, 2, 0), log_q, signs, log_w)

    def _accept(self, new: _State, log_ratio: Tensor) -> float:
        accepted = accepts(log_ratio, self._generator)
        self.state = columns.where(accepted, new, self.state)
        return float(accepted.float().mean())


class _InternalParticles(Particles):
    """The image is the torsions. At fixed torsions, moves follow the forces and need no flow-map Jacobian."""

    def move_stiff(self, beta: float, angle: float) -> float:
        old, target = self.state, self._target
        given = target.proposal.stiff.condition(old.image)
        end = glide_noise(target, old.image, given, old.stiff_noise, None, beta, angle, self._generator)
        return self._accept(old._replace(stiff_noise=end.noise, log_w=end.log_w - old.log_q_image), end.log_ratio)

    def positions(self) -> Tensor:
        return self._target.proposal.completed(self.state.image, self.state.stiff_noise)[0]

    def _noise_sizes(self) -> tuple[int, int]:
        return self._target.proposal.n_soft, self._target.proposal.n_stiff

    def _weighed(self, flow_noise: Tensor, stiff_noise: Tensor) -> _State:
        torsions, log_q, signs = self._target.proposal.torsions(flow_noise.T, self._times)
        log_w = finite_or_zero_weight(self._target.complete(torsions, stiff_noise)[1] - log_q)
        return _State(flow_noise, stiff_noise, torsions, log_q, signs, log_w)
