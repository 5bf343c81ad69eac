"""Importance sampling: draws from the proposal, weighted by the System's own energies, in batches on all cores."""

import copy
import itertools
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.auditing import is_confirmed
from openmmfalcon.inference.cluster import spread
from openmmfalcon.inference.target import Target, finite_or_zero_weight
from openmmfalcon.inference.weights import Draws
from openmmfalcon.inference.workers import Workers

if TYPE_CHECKING:
    from distributed import Client

_GPU_BATCHES, _LARGEST_BATCH = 64, 2**17


class Batch(NamedTuple):
    """One batch of `Draws`, as tensors."""

    positions: Tensor
    energies: Tensor
    log_weights: Tensor
    signs: Tensor


MakeBatch = Callable[[int, np.random.SeedSequence], Batch]
# A batch's size and random stream, and the fields of the `Batch` that they give.
_Order = tuple[int, np.random.SeedSequence]
_Arrays = list[np.ndarray]


def batch_size(target: Target) -> int:
    """Large enough to hide the cost of calling torch, and small enough for a batch to stay in the caches."""
    largest = 128 if target.scorer.context_seconds > 1e-3 else _LARGEST_BATCH
    if target.device.type == "cpu":
        return min(largest, target.proposal.batch_on_cpu)
    # A GPU has no such caches to fit, and needs far more rows to hide its launches.
    return min(largest, _GPU_BATCHES * target.proposal.batch_on_cpu)


def draw(
    target: Target,
    n: int,
    times: Tensor,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None] = lambda fraction: None,
    executor: "Client | None" = None,
) -> Draws:
    """`n` independent weighted draws."""
    return collect(target, n, partial(_propose, target, times), seed, on_progress, executor=executor)


def collect(
    target: Target,
    n: int,
    make_batch: MakeBatch,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
    families: np.ndarray | None = None,
    executor: "Client | None" = None,
) -> Draws:
    """Fill `n` draws batch by batch, and have the Context confirm their energies.

    Each batch has its own random stream, so the number of threads or workers does not change the draws. `seed` is not
    used up. With an executor, `make_batch` must be picklable.
    """
    positions = np.empty((n, target.proposal.n_particles, 3), dtype=np.float32)
    energies, log_weights, signs = np.empty(n), np.empty(n), np.empty(n, dtype=np.int8)
    size = batch_size(target)
    starts = range(0, n, size)

    def store(index: int, arrays: _Arrays) -> None:
        rows = slice(starts[index], starts[index] + size)
        positions[rows], energies[rows], log_weights[rows], signs[rows] = arrays

    def fill_here(orders: Sequence[_Order]) -> Generator[None, None, None]:
        with Workers(len(orders)) as workers:
            yield from workers.stream(lambda i: store(i, _arrays(make_batch(*orders[i]))), range(len(orders)))

    def fill_on(client: "Client", orders: Sequence[_Order]) -> Generator[None, None, None]:
        with closing(spread(client, _RemoteBatches(target, make_batch), orders)) as results:
            yield from itertools.starmap(store, results)

    while True:
        scorer_before = target.scorer.describe()
        orders = [
            (min(size, n - start), np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, start)))
            for start in starts
        ]
        with closing(fill_here(orders) if executor is None else fill_on(executor, orders)) as filling:
            for done, _ in enumerate(filling, 1):
                on_progress(done / len(starts))
        if is_confirmed(target.scorer, scorer_before, positions, energies, log_weights):
            return Draws(positions, energies, log_weights, signs, families)


class _RemoteBatches:
    """Makes batches on a Dask worker. Its kernels are built anew there, so its own Context checks its first batch."""

    def __init__(self, target: Target, make_batch: MakeBatch) -> None:
        self._target, self._make_batch = target, make_batch
        self._confirmed = False

    def __call__(self, order: _Order) -> _Arrays:
        while True:
            scorer_before = self._target.scorer.describe()
            # A batch may spawn from its stream, which would change a second attempt.
            arrays = _arrays(self._make_batch(*copy.deepcopy(order)))
            if self._confirmed or is_confirmed(self._target.scorer, scorer_before, *arrays[:3]):
                self._confirmed = True
                return arrays


@torch.inference_mode()
def _propose(target: Target, times: Tensor, count: int, stream: np.random.SeedSequence) -> Batch:
    noise = target.normal(target.proposal.n_noise, count, target.generator(stream))
    positions, log_q, signs = target.proposal(noise.T, times)
    energies = target.scorer.energies(positions, threads=1)
    return Batch(positions, energies, finite_or_zero_weight(-energies / target.kt - log_q), signs)


def _arrays(batch: Batch) -> _Arrays:
    return [part.numpy(force=True) for part in batch]
