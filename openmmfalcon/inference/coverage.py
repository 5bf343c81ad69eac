"""Checks that the model proposes every state that matters, by searches that never see its proposals.

A high ESS cannot show this: a basin that is never drawn leaves no trace in the weights.
"""

import copy
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from openmmfalcon.inference import columns
from openmmfalcon.inference.diagnostics import HEAVY_WEIGHTS
from openmmfalcon.inference.searches import MASS_MARGIN, RELEVANT_ENERGY, Finds, annealed, quenched
from openmmfalcon.inference.target import Points, Target
from openmmfalcon.inference.weights import Draws, scaled_weights, systematic_resample
from openmmfalcon.inference.workers import Workers
from openmmfalcon.molecule.automorphisms import Symmetries
from openmmfalcon.molecule.molecule import Molecule


class Coverage(NamedTuple):
    """The shares of walkers above each of `HEAVY_WEIGHTS`, and walkers above the last, in step with their share."""

    heavy_shares: list[float]
    missed: Points


def check_coverage(
    target: Target,
    molecule: Molecule,
    symmetries: Symmetries,
    pilot: Draws,
    size: int,
    replicas: int,
    seed: np.random.SeedSequence,
) -> Coverage:
    """Search with `size` Monte Carlo walkers and with `replicas` of dynamics. `pilot` holds draws of the model."""
    log_z = float(np.logaddexp.reduce(pilot.log_weights) - math.log(len(pilot)))
    weights = scaled_weights(pilot.log_weights)
    mean_energy = float(weights @ np.where(weights > 0, pilot.energies, 0) / max(weights.sum(), 1)) / target.kt
    streams = seed.spawn(3)
    # Walkers move best with the trained stiff stage, but it also steers them to the basins that it was trained on.
    impartial = Target(copy.deepcopy(target.proposal), target.scorer, target.kt)
    for parameter in impartial.proposal.stiff.parameters():
        parameter.data.zero_()
    searches = [
        partial(quenched, target, molecule, replicas, mean_energy + RELEVANT_ENERGY, streams[2]),
        partial(annealed, target, molecule, symmetries, size // 2, streams[0]),
        partial(annealed, impartial, molecule, symmetries, size // 2, streams[1]),
    ]

    @torch.no_grad()
    def search_and_weigh(search: partial[Finds]) -> Coverage:
        finds = search()
        points, stiff, warp = finds.points, target.proposal.stiff, target.proposal.warp
        log_q = stiff.inverse(points.whitened, stiff.condition(points.torsions))[1] + warp.log_density(points.torsions)
        # A point so far out that its density overflows is as heavy as can be.
        log_w = (points.log_p - log_q - log_z).nan_to_num(math.inf).where(points.log_p.isfinite(), -math.inf)
        heavy = log_w > log_w.new_tensor(HEAVY_WEIGHTS).log()[:, None]
        # A search can end in a shallower funnel than the model's. Either measure alone could wrongly say so.
        log_relevance = max(finds.log_mass + MASS_MARGIN - log_z, mean_energy - finds.mean_energy)
        votes = (heavy * finds.votes).numpy(force=True) * math.exp(min(0.0, log_relevance))
        shares = np.minimum(votes.mean(1), 1)
        count = round(shares[-1] * size)
        rows = systematic_resample(votes[-1], count, np.random.default_rng(seed)) if count else np.empty(0)
        return Coverage(shares.tolist(), points.take(torch.as_tensor(rows, dtype=torch.long, device=target.device)))

    with Workers(len(searches)) as workers:
        results = workers.map(search_and_weigh, searches)
    # Its shares are not the target's, so dynamics only counts where a basin is missed outright.
    shares = np.maximum(np.mean([result.heavy_shares for result in results[1:]], 0), results[0].heavy_shares[-1])
    return Coverage(shares.tolist(), columns.join([result.missed for result in results]))
