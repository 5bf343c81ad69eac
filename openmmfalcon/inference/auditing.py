"""Has the Context confirm the energies of the draws that matter most."""

import numpy as np
import torch

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.errors import FalconError

_AUDITED = 3
CALLS_OF_AN_AUDIT = 4 * _AUDITED


def telling_rows(log_weights: np.ndarray) -> np.ndarray:
    """The heaviest few, and the first few that have any weight, which are as random as any."""
    rows = np.flatnonzero(log_weights > -np.inf)
    few = min(_AUDITED, len(rows))
    return np.union1d(rows[:few], rows[np.argpartition(log_weights[rows], -few)[-few:]]) if few else rows


def is_confirmed(
    scorer: Scorer, scorer_before: str, positions: np.ndarray, energies: np.ndarray, log_weights: np.ndarray
) -> bool:
    """Whether the Context agrees on the `telling_rows`. `scorer_before` is its description from before they were made.

    If not, the kernels at fault are gone, and the draws are to be made again. Raises if no kernel here is at fault,
    since they would then be made again for ever.
    """
    rows = telling_rows(log_weights)
    if not len(rows) or scorer.audit(torch.from_numpy(positions[rows]), torch.from_numpy(energies[rows])):
        return True
    if scorer.describe() == scorer_before:
        raise FalconError(
            "The draws' energies disagree with OpenMM's on this machine. A force that runs code must depend on the "
            "positions alone, and any Dask workers need the same versions of OpenMM and openmmfalcon."
        )
    return False
