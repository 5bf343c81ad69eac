"""The Boltzmann density in the model's coordinates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.model.proposal import Proposal
from openmmfalcon.molecule.automorphisms import Symmetries


class Points(NamedTuple):
    """Scored conformations, with the batch last: θ (d, B), y (n, B), ln p (B,) and its gradient in y (n, B)."""

    torsions: Tensor
    whitened: Tensor
    log_p: Tensor
    gradient: Tensor

    def take(self, rows: Tensor) -> "Points":
        """The points with these indices."""
        return Points._make(field.index_select(-1, rows) for field in self)

    def where(self, keep: Tensor, others: "Points") -> "Points":
        """These points where `keep` is true, and `others` elsewhere."""
        return Points._make(mine.where(keep, theirs) for mine, theirs in zip(self, others, strict=True))

    @staticmethod
    def join(parts: Sequence["Points"]) -> "Points":
        """One batch from many."""
        return Points._make(torch.cat(fields, -1) for fields in zip(*parts, strict=True))


class Target:
    """p(θ, y) = exp(−U / kT) times the measure. ln p is float64, since an energy's zero can lie anywhere."""

    def __init__(self, proposal: Proposal, scorer: Scorer, kt: float) -> None:
        self.proposal = proposal
        self.scorer = scorer
        self.kt = kt

    def stiff_noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Standard normal ε (n, count)."""
        return self.normal(self.proposal.n_stiff, count, generator)

    @staticmethod
    def normal(size: int, count: int, generator: torch.Generator) -> Tensor:
        """Standard normal noise (size, count) on the generator's device."""
        return torch.randn(size, count, generator=generator, dtype=torch.float32, device=generator.device)

    @torch.no_grad()
    def complete(self, torsions: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """y from θ and ε by the stiff stage, and its log weight ln p(θ, y) − ln q(y | θ)."""
        stiff = self.proposal.stiff
        whitened, log_q = stiff(noise, stiff.condition(torsions))
        positions, log_measure = self.proposal.conformations(torsions, whitened)
        energies = self.scorer.energies(positions, threads=1, exact=False)
        return whitened, finite_or_zero_weight(log_measure - energies / self.kt - log_q)

    @torch.enable_grad()
    def score(self, torsions: Tensor, whitened: Tensor) -> Points:
        """ln p together with its gradient."""
        variable = whitened.detach().requires_grad_()
        positions, log_measure = self.proposal.conformations(torsions, variable)
        energies, forces = self.scorer.energies_and_forces(positions.detach(), threads=1, exact=False)
        # One scalar, because handing autograd a vector to pull back makes it import sympy.
        (gradient,) = torch.autograd.grad((positions * forces).sum() / self.kt + log_measure.sum(), variable)
        log_p = finite_or_zero_weight(log_measure.detach() - energies / self.kt)
        return Points(torsions, whitened, log_p, gradient.nan_to_num_(0, 0, 0))

    def score_positions(self, positions: np.ndarray) -> Points:
        """As `score`, from positions (B, N, 3)."""
        torsions, stiff_coordinates = self.proposal.measure(positions)
        return self.score(torsions, self.proposal.stiff.whiten(stiff_coordinates))

    @torch.no_grad()
    def copies(self, points: Points, symmetries: Symmetries, generator: torch.Generator) -> Points:
        """A random symmetric copy of each point. It is scored anew, so the energy need not share the symmetry."""
        positions = self.proposal.conformations(points.torsions, points.whitened)[0].numpy()
        chosen = torch.randint(len(symmetries.hands), (len(positions),), generator=generator).numpy()
        relabelled = np.take_along_axis(positions, symmetries.orders[chosen, :, None], 1)
        return self.score_positions(relabelled * symmetries.hands[chosen, None, None])


def finite_or_zero_weight(log_weights: Tensor) -> Tensor:
    """−∞ in place of every log weight that is not finite."""
    return log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)
