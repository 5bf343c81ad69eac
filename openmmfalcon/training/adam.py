"""Adam on one flat buffer.

Importing `torch.optim` takes seconds, and its per-tensor updates cost more than our small networks' gradients.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_MEMORY = 0.99
_LARGEST_JUMP_IN_NORM = 2.0


class Adam:
    """Adam (Kingma and Ba, 2015), with gradients clipped to a multiple of their recent norm."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._mean = self._parameters[0].new_zeros(sum(self._sizes))
        self._square = torch.zeros_like(self._mean)
        self._usual_norm = 0.0
        self._steps = 0

    def step(self, loss: Tensor, rate: float) -> None:
        """Descend the gradient of `loss`. A gradient that is not finite is skipped."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch.cat([each.reshape(-1) for each in gradients])
        norm = float(gradient.dot(gradient).sqrt())
        if not 0.0 < norm < float("inf"):
            return
        allowed = min(norm, _LARGEST_JUMP_IN_NORM * self._usual_norm) if self._steps else norm
        self._steps += 1
        self._usual_norm += (allowed - self._usual_norm) / min(self._steps, 10)
        gradient *= allowed / norm
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        # The constant keeps the running square out of the slow subnormal range.
        self._square.lerp_(gradient.square_().add_(1e-20), 1 - _MEMORY)
        update = self._square.rsqrt().mul_(self._mean)
        rate *= (1 - _MEMORY**self._steps) ** 0.5 / (1 - _MOMENTUM**self._steps)
        with torch.no_grad():
            for parameter, change in zip(self._parameters, update.split(self._sizes), strict=True):
                parameter.sub_(change.view_as(parameter), alpha=rate)
