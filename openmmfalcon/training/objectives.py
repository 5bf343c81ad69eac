"""Losses of the warp and the stiff stage.

Both gradients vanish point by point where the model equals the target. So the data only say where to look, the
energies say what is true, and neither unconverged walkers nor a biased trajectory can shift the optimum.
"""

import torch
from torch import Tensor

from openmmfalcon.inference.target import Points
from openmmfalcon.model.conditioner import Conditioning
from openmmfalcon.model.stiff import StiffStage
from openmmfalcon.model.warp import TorsionWarp

_LARGEST_PULL, _LARGEST_REACH = 1.5, 4.0
_REVIVAL = 0.2


def warp_loss(warp: TorsionWarp, torsions: Tensor, log_p: Tensor) -> Tensor:
    """A loss with the gradient of KL(p ‖ q), at an equal mixture of draws from the normalised p and from q.

    That gradient is −∫ (p − q) ∇ ln q, and (p − q) / (p + q) = tanh(ln(p / q) / 2) is bounded.
    """
    learned = warp.learned_log_densities(torsions)
    log_q = warp.with_uniform_share(learned)
    excess = ((log_p - log_q.detach()) / 2).tanh()
    excess = excess - excess.mean()
    # Far below the uniform share, ln q has no gradient, and a basin that was lost there could never come back.
    return -(excess * torch.where(excess > 0, log_q.lerp(learned.sum(0), _REVIVAL), log_q)).mean()


def stiff_loss(stiff: StiffStage, points: Points) -> Tensor:
    """A loss whose gradient is the path gradient of the KL divergence at fixed torsions, which uses the forces.

    It moves the noise ε of each point down ∇_ε ln w (Vaitl et al., 2022).
    """
    given = stiff.condition(points.torsions)
    noise, _ = stiff.inverse(points.whitened, given)
    variable = noise.detach().requires_grad_()
    whitened, log_q = stiff(variable, Conditioning._make(each.detach() for each in given))
    (pull,) = torch.autograd.grad((whitened * points.gradient).sum() - log_q.sum(), variable)
    # Clashes pull without bound, and a point far out has great leverage on the quadratic terms, so both are capped.
    size, reach = pull.square().sum(0).sqrt(), variable.detach().abs().amax(0)
    cap = (_LARGEST_PULL * size.nanmedian() / size).clamp_max(1) * (_LARGEST_REACH / reach).clamp_max(1).square()
    pull = (pull * cap).nan_to_num(0, 0, 0)
    return (pull * noise).sum(0).mean()
