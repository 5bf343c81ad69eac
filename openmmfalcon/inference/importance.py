"""Plain importance sampling: draws from the proposal, weighted by the System's own energies."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.target import Target
from openmmfalcon.inference.weights import Draws
from openmmfalcon.inference.workers import Workers, torch_generator

_AUDITED = 3


def batch_size(target: Target) -> int:
    """Large enough to hide the cost of calling torch, and small enough for a batch to stay in the caches."""
    return 2048 if target.proposal.n_stiff < 100 else 1024


def draw(
    target: Target,
    n: int,
    times: Tensor,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Draws:
    """`n` independent weighted draws. Each batch has its own random stream, so the thread count does not matter."""
    proposal = target.proposal
    positions = np.empty((n, len(proposal.placement.slots), 3), dtype=np.float32)
    energies, log_q, signs = np.empty(n), np.empty(n), np.empty(n, dtype=np.int8)
    size = batch_size(target)
    batches = [slice(start, min(start + size, n)) for start in range(0, n, size)]

    @torch.inference_mode()
    def propose(rows: slice, stream: np.random.SeedSequence) -> None:
        shape = (proposal.n_soft + proposal.n_stiff, rows.stop - rows.start)
        noise = torch.randn(shape, generator=torch_generator(stream), dtype=torch.float32)
        positions[rows], log_q[rows], signs[rows] = (each.numpy() for each in proposal(noise.T, times))
        score(rows)

    def score(rows: slice) -> None:
        energies[rows] = target.scorer.energies(torch.from_numpy(positions[rows]), threads=1).numpy()

    def log_weights() -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(-energies / target.kt - log_q, False, -np.inf, -np.inf, -np.inf)

    with Workers(len(batches)) as workers:
        streams = zip(batches, seed.spawn(len(batches)), strict=True)
        for done, _ in enumerate(workers.stream(lambda task: propose(*task), streams), 1):
            on_progress(done / len(batches))
        while not passes_audit(target, positions, energies, weights := log_weights()):
            workers.map(score, batches)
    return Draws(positions, energies, weights, signs)


def passes_audit(target: Target, positions: np.ndarray, energies: np.ndarray, log_weights: np.ndarray) -> bool:
    """Check the first few draws, which are random, and the heaviest few against the Context.

    If this fails, the scorer has stopped using the kernels at fault, and all energies must be computed again.
    """
    few = min(_AUDITED, len(energies))
    rows = np.union1d(np.arange(few), np.argpartition(log_weights, -few)[-few:])
    return target.scorer.audit(torch.from_numpy(positions[rows]), torch.from_numpy(energies[rows]))
