"""Importance sampling: draws from the proposal, weighted by the System's own energies, in batches on all cores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.target import Target, finite_or_zero_weight
from openmmfalcon.inference.weights import Draws
from openmmfalcon.inference.workers import Workers, torch_generator

_AUDITED = 3


class Batch(NamedTuple):
    """One batch of `Draws`, as tensors."""

    positions: Tensor
    energies: Tensor
    log_weights: Tensor
    signs: Tensor


def batch_size(target: Target) -> int:
    """Large enough to hide the cost of calling torch, and small enough for a batch to stay in the caches."""
    if target.scorer.context_seconds > 1e-3:
        return 128
    return 2048 if target.proposal.n_particles < 38 else 1024


def draw(
    target: Target,
    n: int,
    times: Tensor,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Draws:
    """`n` independent weighted draws."""
    proposal = target.proposal

    @torch.inference_mode()
    def propose(count: int, stream: np.random.SeedSequence) -> Batch:
        shape = (proposal.n_noise, count)
        noise = torch.randn(shape, generator=torch_generator(stream), dtype=torch.float32)
        positions, log_q, signs = proposal(noise.T, times)
        energies = target.scorer.energies(positions, threads=1)
        return Batch(positions, energies, finite_or_zero_weight(-energies / target.kt - log_q), signs)

    return collect(target, n, propose, seed, on_progress)


def collect(
    target: Target,
    n: int,
    make_batch: Callable[[int, np.random.SeedSequence], Batch],
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
    families: np.ndarray | None = None,
) -> Draws:
    """Fill `n` draws batch by batch, and have the Context confirm their energies.

    Each batch has its own random stream, so the number of threads does not change the draws. `seed` is not used up.
    """
    positions = np.empty((n, target.proposal.n_particles, 3), dtype=np.float32)
    energies, log_weights, signs = np.empty(n), np.empty(n), np.empty(n, dtype=np.int8)
    size = batch_size(target)
    starts = range(0, n, size)

    def fill(start: int) -> None:
        stream = np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, start))
        batch = make_batch(min(size, n - start), stream)
        rows = slice(start, start + size)
        positions[rows], energies[rows], log_weights[rows], signs[rows] = (part.numpy() for part in batch)

    few = min(_AUDITED, n)
    with Workers(len(starts)) as workers:
        while True:
            for done, _ in enumerate(workers.stream(fill, starts), 1):
                on_progress(done / len(starts))
            # The first few draws are as random as any. If the check fails, the kernels at fault are not used again.
            rows = np.union1d(np.arange(few), np.argpartition(log_weights, -few)[-few:])
            if target.scorer.audit(torch.from_numpy(positions[rows]), torch.from_numpy(energies[rows])):
                return Draws(positions, energies, log_weights, signs, families)
