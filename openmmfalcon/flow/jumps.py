"""The few-step flow map and its signed Jacobian determinant."""

import torch
from torch import Tensor, nn

from openmmfalcon.flow.networks import Network
from openmmfalcon.flow.spaces import Space


class FlowMap(nn.Module):
    """The jumps X(x, s, t) = x + (t − s) u(x, s, t), chained along a grid of times. TorchScript can script it.

    A jump may fold, so the determinant keeps its sign. The map has degree one, and hence
    ∫ f(X(z)) det J(z) dz = ∫ f(x) dx for any network; with |det J| that holds only for an invertible map.
    """

    def __init__(self, space: Space, network: Network) -> None:
        super().__init__()
        self.space = space
        self.network = network

    def forward(self, z: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The image (B, d) of `z` (B, d), with ln |det J| (B,) and the sign of det J (B,)."""
        x = z
        log_abs_det = z.new_zeros(z.shape[0])
        sign = z.new_ones(z.shape[0])
        identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
        for i in range(times.shape[0] - 1):
            s, t = times[i], times[i + 1]
            u, jacobian = self.network.with_jacobian(x, s, t)
            jump_sign, jump_log_abs_det = torch.linalg.slogdet(torch.addcmul(identity, t - s, jacobian))
            x = x + (t - s) * u
            log_abs_det = log_abs_det + jump_log_abs_det
            sign = sign * jump_sign
        return self.space.wrap(x), log_abs_det, sign

    @torch.jit.export
    def push(self, z: Tensor, times: Tensor) -> Tensor:
        """The image of `z` alone, at a fraction of the cost."""
        x = z
        for i in range(times.shape[0] - 1):
            s, t = times[i], times[i + 1]
            x = x + (t - s) * self.network(x, s, t)
        return self.space.wrap(x)

    @torch.jit.export
    def round_trip_error(self, z: Tensor, times: Tensor) -> Tensor:
        """The distance (B,) from `z` to where the jumps along `times` and back again leave it."""
        return torch.linalg.vector_norm(
            self.space.displacement(z, self.push(self.push(z, times), times.flip(0))), dim=1
        )
