"""Jumps of torsions to where some earlier conformation had them, which pass between basins in one step."""

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.inference.moves import wrapped

_EACH = 128
# Concentrations of the von Mises laws: widths of about 6°, 13° and 26°, and a uniform law that lets any point leave.
_CONCENTRATIONS = (100.0, 100.0, 20.0, 20.0, 20.0, 5.0, 5.0, 0.0)


class Landmarks:
    """A mixture q of von Mises laws round as many columns from each of `torsions`, which are (d, ·)."""

    def __init__(self, torsions: list[Tensor], rng: np.random.Generator) -> None:
        picks = [each[:, np.resize(rng.permutation(each.shape[1]), _EACH)] for each in torsions if each.shape[1]]
        self._centres = torch.cat(picks, 1)
        self._concentrations = np.resize(_CONCENTRATIONS, self._centres.shape[1])
        concentrations = torch.tensor(self._concentrations, dtype=torch.float32)
        self._pulls = concentrations * torch.stack([self._centres.cos(), self._centres.sin()])
        self._log_norms = concentrations + torch.special.i0e(concentrations).log()

    def draw(self, count: int, rng: np.random.Generator, run: slice = slice(None)) -> Tensor:
        """This `run` of the torsions of `count` draws of q."""
        chosen = rng.integers(len(self._concentrations), size=count)
        centres = self._centres[run, chosen]
        return wrapped(centres + torch.from_numpy(rng.vonmises(0, self._concentrations[chosen], centres.shape)).float())

    def offer(self, torsions: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """`torsions` (d, B) with a run of neighbouring ones redrawn from q's marginal, and ln(q_old / q_new) (B,)."""
        dimension, count = torsions.shape
        length = int((dimension + 1) ** rng.random())
        first = int(rng.integers(dimension - length + 1))
        run, offered = slice(first, first + length), torsions.clone()
        offered[run] = self.draw(count, rng, run)
        return offered, self._log_density(torsions, run) - self._log_density(offered, run)

    def _log_density(self, torsions: Tensor, run: slice) -> Tensor:
        features = torch.cat([torsions[run].cos(), torsions[run].sin()])
        exponents = torch.addmm(
            self._log_norms, features.T, self._pulls[:, run].flatten(0, 1), beta=run.start - run.stop
        )
        return exponents.logsumexp(1)
