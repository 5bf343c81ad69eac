"""The densities p_old^(1−λ) p_new^λ between two targets of one molecule, and Metropolis moves that keep them.

The moves act on the whitened internal coordinates of an untrained model, so they meet the constraints, stay in the
held configuration, and need no flow map.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.inference import columns
from openmmfalcon.inference.landmarks import Landmarks
from openmmfalcon.inference.moves import accepts, glide_noise, wrapped
from openmmfalcon.inference.target import Target, finite_or_zero_weight
from openmmfalcon.inference.workers import torch_generator

_NUDGES = 2
_CALLS_OF_A_GLIDE = 4


@dataclass(frozen=True)
class Passage:
    """Two targets in the coordinates of one proposal, whose stiff stage is the identity."""

    old: Target
    new: Target

    @property
    def jumps(self) -> int:
        """In one sweep."""
        return self.new.proposal.n_soft and self.new.proposal.n_soft + 3

    @property
    def calls_of_a_sweep(self) -> int:
        """Energy calls for one chain."""
        return self.jumps + _NUDGES + _CALLS_OF_A_GLIDE

    def at(self, progress: float) -> Target:
        """The target at λ = `progress`."""
        old, new = self.old, self.new
        if progress == 1:
            return new
        if old.scorer is new.scorer:
            return Target(new.proposal, new.scorer, 1 / ((1 - progress) / old.kt + progress / new.kt))
        blend = _Blend([(old.scorer, (1 - progress) / old.kt), (new.scorer, progress / new.kt)])
        return Target(new.proposal, cast(Scorer, blend), 1.0)

    @torch.no_grad()
    def place(self, torsions: Tensor, whitened: Tensor) -> "Places":
        positions, log_measure = self.new.proposal.conformations(torsions, whitened)
        new = self.new.scorer.energies(positions, threads=1, exact=False)
        same = self.old.scorer is self.new.scorer
        old = new if same else self.old.scorer.energies(positions, threads=1, exact=False)
        return Places(torsions, whitened, log_measure, old / self.old.kt, new / self.new.kt)

    def measure(self, positions: Tensor) -> "Places":
        """As `place`, from positions (B, N, 3)."""
        torsions, stiff_coordinates = self.new.proposal.measure(positions)
        return self.place(torsions, self.new.proposal.stiff.whiten(stiff_coordinates))


class Places(NamedTuple):
    """With the batch last: θ (d, B), y (n, B), and the log measure and both reduced energies (B,)."""

    torsions: Tensor
    whitened: Tensor
    log_measure: Tensor
    u_old: Tensor
    u_new: Tensor

    @property
    def log_ratios(self) -> Tensor:
        """ln(p_new / p_old), unnormalised."""
        return finite_or_zero_weight(self.u_old - self.u_new)

    def log_p(self, progress: float) -> Tensor:
        energy = self.u_new if progress == 1 else torch.lerp(self.u_old, self.u_new, progress)
        return finite_or_zero_weight(self.log_measure - energy)


class Reach(NamedTuple):
    """The angle of a glide of the stiff coordinates, and the width in radians of a nudge of all torsions."""

    glide: float = 0.7
    nudge: float = 0.1


class Chains:
    """A batch of Markov chains. `drift` (B,) adds up what torsion moves have changed ln(p_new / p_old) by."""

    def __init__(self, passage: Passage, places: Places, landmarks: Landmarks, seed: np.random.SeedSequence) -> None:
        self.places = places
        self.drift = torch.zeros_like(places.u_new)
        self._passage, self._landmarks = passage, landmarks
        self._generator, self._rng = torch_generator(seed), np.random.default_rng(seed.spawn(1)[0])

    @torch.no_grad()
    def sweep(self, progress: float, reach: Reach) -> tuple[float, float]:
        """Move at λ = `progress`. Returns the accepted shares of the glides and of the nudges."""
        nudged, before = 0.0, self.places.log_ratios
        if self._passage.jumps:
            for _ in range(self._passage.jumps):
                self._turn(progress, *self._landmarks.offer(self.places.torsions, self._rng))
            for _ in range(_NUDGES):
                steps = torch.empty_like(self.places.torsions).normal_(0, reach.nudge, generator=self._generator)
                nudged += self._turn(progress, wrapped(self.places.torsions + steps), 0.0) / _NUDGES
        self.drift += (self.places.log_ratios - before).nan_to_num(0, 0, 0)
        return self._glide(progress, reach.glide), nudged

    def _turn(self, progress: float, torsions: Tensor, log_hastings: Tensor | float) -> float:
        offered = self._passage.place(torsions, self.places.whitened)
        accepted = accepts(offered.log_p(progress) - self.places.log_p(progress) + log_hastings, self._generator)
        self.places = columns.where(accepted, offered, self.places)
        return float(accepted.float().mean())

    def _glide(self, progress: float, angle: float) -> float:
        target, (torsions, whitened, *_) = self._passage.at(progress), self.places
        given = target.proposal.stiff.condition(torsions)
        end = glide_noise(target, torsions, given, whitened, None, 1.0, angle, self._generator)
        accepted = accepts(end.log_ratio, self._generator)
        self.places = self._passage.place(torsions, end.points.whitened.where(accepted, whitened))
        return float(accepted.float().mean())


class _Blend(NamedTuple):
    """Stands in for a `Scorer` in `Target.score`: a sum of Systems, each times a factor."""

    terms: list[tuple[Scorer, float]]

    def energies_and_forces(self, positions: Tensor, threads: int, exact: bool) -> tuple[Tensor, Tensor]:
        (energies, forces), (more_energies, more_forces) = (
            [part * factor for part in scorer.energies_and_forces(positions, threads, exact=exact)]
            for scorer, factor in self.terms
        )
        return energies + more_energies, forces + more_forces
