"""The Boltzmann density in the model's coordinates."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.inference import columns
from openmmfalcon.inference.workers import torch_generator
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
        return columns.take(self, rows)

    def put(self, rows: Tensor, others: "Points") -> "Points":
        """These points, with `others` at these indices."""
        return Points._make(mine.index_copy(-1, rows, theirs) for mine, theirs in zip(self, others, strict=True))


class Target:
    """p(θ, y) = exp(−U / kT) times the measure. ln p is float64, since an energy's zero can lie anywhere."""

    def __init__(self, proposal: Proposal, scorer: Scorer, kt: float) -> None:
        self.proposal = proposal
        self.scorer = scorer
        self.kt = kt

    @property
    def device(self) -> torch.device:
        return self.proposal.times.device

    def generator(self, seed: np.random.SeedSequence) -> torch.Generator:
        """A random stream on the model's device."""
        return torch_generator(seed, self.device)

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

    def score_positions(self, positions: np.ndarray | Tensor) -> Points:
        """As `score`, from positions (B, N, 3)."""
        torsions, stiff_coordinates = self.proposal.measure(positions)
        return self.score(torsions, self.proposal.stiff.whiten(stiff_coordinates))

    @torch.no_grad()
    def copies(self, points: Points, symmetries: Symmetries, generator: torch.Generator) -> Points:
        """A random symmetric copy of each point. It is scored anew, so the energy need not share the symmetry."""
        positions, _ = self.proposal.conformations(points.torsions, points.whitened)
        chosen = random_rows(len(symmetries.hands), len(positions), generator)
        orders = positions.new_tensor(symmetries.orders, dtype=torch.long)[chosen, :, None]
        hands = positions.new_tensor(symmetries.hands)[chosen, None, None]
        return self.score_positions(positions.take_along_dim(orders, 1) * hands)


def random_rows(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """`count` indices below `rows`, on the generator's device."""
    return torch.randint(rows, (count,), generator=generator, device=generator.device)


def finite_or_zero_weight(log_weights: Tensor) -> Tensor:
    """−∞ in place of every log weight that is not finite."""
    return log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)
