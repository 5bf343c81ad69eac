"""A search for basins of a new target that can afford only a few hundred energy calls.

The old System does the costly part: it spreads walkers over the torsions and relaxes their stiff coordinates. The new
one scores each once. In later rounds, walkers are scattered round the best so far, as p_old^β p_new / p_old ranks them
at a rising β.
"""

import math

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference import columns
from openmmfalcon.inference.landmarks import Landmarks
from openmmfalcon.inference.passage import Passage, Places
from openmmfalcon.inference.sightings import OUTRIGHT, Sightings
from openmmfalcon.inference.walkers import Walkers
from openmmfalcon.inference.workers import torch_generator
from openmmfalcon.molecule.molecule import Molecule

_SPREADING_BETAS = (0.02, 0.15)
_RANKING_BETAS = (0.02, 0.1, 0.2, 0.35, 0.55, 0.8)
_PARENT_SHARE, _RELAXATIONS = 0.1, 4


@torch.no_grad()
def scout(passage: Passage, molecule: Molecule, calls: int, seed: np.random.SeedSequence) -> Sightings:
    """Spend half of `calls` on hot walkers of the old target, and the rest on following the best of them."""
    old, generator, rng = passage.old, torch_generator(seed), np.random.default_rng(seed)
    start, _ = old.proposal.measure(molecule.positions[None])
    scored = []
    for beta in _SPREADING_BETAS:
        walkers = Walkers(old, start, calls // 2 // len(_SPREADING_BETAS), generator)
        walkers.wander(10 * len(start), beta)
        scored.append(_scored(passage, walkers))
    size = calls // 2 // len(_RANKING_BETAS)
    for beta in _RANKING_BETAS if len(start) else ():
        places, energies = _joined(scored)
        ranks = (places.log_ratios - beta * energies).nan_to_num(-math.inf)
        parents = places.torsions[:, ranks.topk(math.ceil(_PARENT_SHARE * size)).indices]
        scored.append(_scored(passage, Walkers(old, Landmarks([parents], rng).draw(8 * size, rng), size, generator)))
    places, energies = _joined(scored)
    depths = (energies - places.log_ratios).nan_to_num(math.inf).numpy()
    # As if each basin were as wide as the draws' own, and all the later rounds had gone to it.
    return Sightings(places, lambda _, mean: np.exp(np.minimum(mean - depths, 0)) / (calls // 2), OUTRIGHT)


def _scored(passage: Passage, walkers: Walkers) -> tuple[Places, Tensor]:
    """The walkers once relaxed, and the old target's mean reduced energy at the torsions of each."""
    for _ in range(_RELAXATIONS):
        walkers.relax(1.0)
    torsions, whitened, log_p, gradient = walkers.points
    places = passage.place(torsions, whitened)
    # The virial has a known mean, and cancels most of the thermal noise of the stiff coordinates.
    energies = places.u_old + ((whitened * gradient).sum(0) + len(whitened)) / 2
    return places, energies.where(log_p.isfinite(), math.inf)


def _joined(scored: list[tuple[Places, Tensor]]) -> tuple[Places, Tensor]:
    places, energies = zip(*scored, strict=True)
    return columns.join(places), torch.cat(energies)
