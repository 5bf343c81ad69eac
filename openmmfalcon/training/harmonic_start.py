"""Starts the stiff stage as the harmonic approximation at the start structure."""

import numpy as np
import torch

from openmmfalcon.errors import FalconError
from openmmfalcon.inference.target import Target
from openmmfalcon.molecule.coordinates import ANGLE, ZMatrix

_STEP = 2e-3
_WIDEST = 0.3
# A free joint may start straight, where its angle has no density and the dihedrals round it no meaning.
_STRAIGHTEST = 2.8


def start_harmonic(target: Target, zmatrix: ZMatrix, positions: np.ndarray) -> None:
    """Set the stiff stage's centre and whitening from the Hessian at `positions` (N, 3), unless that has been done."""
    proposal, stiff = target.proposal, target.proposal.stiff
    identity = torch.eye(proposal.n_stiff, dtype=torch.float32, device=target.device)
    if not stiff.cholesky.equal(identity):
        return
    torsions, centre = proposal.measure(positions[None])
    is_angle = torch.tensor([[zmatrix.is_angle(each, ANGLE)] for each in zmatrix.stiff], device=target.device)
    stiff.centre.copy_(centre.clamp_max(_STRAIGHTEST).where(is_angle, centre))
    steps = _STEP * torch.cat([identity, -identity], 1)
    points = target.score(torsions.expand(-1, steps.shape[1]), steps)
    if not points.log_p.isfinite().any():
        raise FalconError("The energy is not finite at the start structure. Check the System's parameters.")
    above, below = points.gradient.double().chunk(2, 1)
    hessian = (below - above) / (2 * _STEP)
    curvatures, modes = torch.linalg.eigh((hessian + hessian.T) / 2)
    stiff.cholesky.copy_(torch.linalg.cholesky((modes / curvatures.clamp_min(_WIDEST**-2)) @ modes.T))
