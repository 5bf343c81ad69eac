"""The layers of a diffusion transformer, each with the rule that carries tangents through it.

Tokens have shape (B, N, W). Their tangents have shape (B, N, D, W), for D directions at once.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from openmmfalcon.flow.parameters import uniform_parameter, zero_parameter


class Linear(nn.Module):
    """h ↦ h Wᵀ + b. Without a generator it starts at zero."""

    def __init__(self, inputs: int, outputs: int, generator: torch.Generator | None = None) -> None:
        super().__init__()
        shape = (outputs, inputs)
        self.weight = zero_parameter(shape) if generator is None else uniform_parameter(shape, inputs / 3, generator)
        self.bias = zero_parameter((outputs,))

    def forward(self, h: Tensor) -> Tensor:
        return functional.linear(h, self.weight, self.bias)

    def carry(self, tangents: Tensor) -> Tensor:
        if not tangents.is_cpu:
            # A convolution on a GPU would default to TF32.
            return functional.linear(tangents, self.weight)
        # As a 1 × 1 convolution the product goes to oneDNN, which is twice as fast as MKL on AMD processors.
        image = tangents.flatten(0, 1).unsqueeze(1).permute(0, 3, 1, 2)
        product = functional.conv2d(image, self.weight[:, :, None, None]).permute(0, 2, 3, 1)
        return product.reshape(tangents.shape[0], tangents.shape[1], tangents.shape[2], self.weight.shape[0])


def normalise(h: Tensor) -> Tensor:
    return functional.layer_norm(h, [h.shape[2]], eps=1e-6)


def carry_through_norm(h: Tensor, tangents: Tensor) -> Tensor:
    """The Jacobian of `normalise` removes the parts along 1 and along its result. It is symmetric."""
    variance, mean = torch.var_mean(h, 2, correction=0, keepdim=True)
    gain = (variance + 1e-6).rsqrt()
    removed = torch.stack([torch.ones_like(h), (h - mean) * gain], 2)
    parts = tangents @ removed.transpose(2, 3)
    return (parts @ (removed / -h.shape[2])).add_(tangents).mul_(gain[:, :, None])


class Visit(NamedTuple):
    """What a block computed on its way, and its tangent rules need.

    Attributes:
        entering, middle, leaving: The tokens before attention, after it, and after the MLP.
        gains: (B or 1, 1, 6, W): the shift, scale and gate of attention, then those of the MLP.
        query, key, value: (B, heads, N, W / heads). The query includes the usual 1 / √(W / heads).
        attention: (B, heads, N, N).
        hidden: (B, N, 4W), before the GELU.
    """

    entering: Tensor
    middle: Tensor
    leaving: Tensor
    gains: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    attention: Tensor
    hidden: Tensor


class Block(nn.Module):
    """Self-attention, then an MLP, each behind an adaptive layer norm and a gate that starts shut (adaLN-Zero)."""

    def __init__(self, width: int, heads: int, conditioning: int, generator: torch.Generator) -> None:
        super().__init__()
        self.heads, self.query_scale = heads, (width / heads) ** -0.5
        self.modulation = Linear(conditioning, 6 * width)
        self.project, self.merge = Linear(width, 3 * width, generator), Linear(width, width, generator)
        self.up, self.down = Linear(width, 4 * width, generator), Linear(4 * width, width, generator)
        with torch.no_grad():
            self.modulation.bias.view(2, 3, width)[:, 1] = 1

    def forward(self, h: Tensor, condition: Tensor) -> Visit:
        """`condition` has shape (B or 1, C)."""
        gains = self.modulation(condition).view(-1, 1, 6, h.shape[2])
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = gains.unbind(2)
        projected = self.project(torch.addcmul(shift, normalise(h), scale)).unflatten(2, [3, self.heads, -1])
        query, key, value = projected.permute(2, 0, 3, 1, 4).contiguous().unbind()
        query = query * self.query_scale
        attention = (query @ key.transpose(2, 3)).softmax(3)
        middle = torch.addcmul(h, self.merge((attention @ value).transpose(1, 2).flatten(2)), gate)
        hidden = self.up(torch.addcmul(mlp_shift, normalise(middle), mlp_scale))
        leaving = torch.addcmul(middle, self.down(functional.gelu(hidden)), mlp_gate)
        return Visit(h, middle, leaving, gains, query, key, value, attention, hidden)

    def carry_to_attention(self, visit: Visit, tangents: Tensor) -> Tensor:
        """The tangents (B, N, D, 3W) of queries, keys and values. Each token's depend on that token's alone."""
        return self.project.carry(carry_through_norm(visit.entering, tangents).mul_(visit.gains[:, :, 1:2]))

    def carry_through_attention(self, visit: Visit, projected: Tensor) -> Tensor:
        """The tangents of the heads' outputs, from those of `carry_to_attention`. Only here do the tokens mix."""
        batch, tokens, directions = projected.shape[:3]
        split = projected.unflatten(3, [3, self.heads, -1]).permute(3, 0, 4, 1, 2, 5).contiguous()
        query, key, value = split.flatten(1, 2).unbind()
        attention = visit.attention.flatten(0, 1)
        by_query = query.flatten(1, 2) @ (visit.key * self.query_scale).flatten(0, 1).transpose(1, 2)
        by_key = key.flatten(1, 2) @ visit.query.flatten(0, 1).transpose(1, 2)
        shape = [-1, tokens, directions, tokens]
        shares = by_query.view(shape).add_(by_key.view(shape).transpose(1, 3)).mul_(attention[:, :, None])
        shares.addcmul_(shares.sum(3, keepdim=True), attention[:, :, None], value=-1)
        mixed = (attention @ value.flatten(2)).view(batch * self.heads, tokens * directions, -1)
        mixed.baddbmm_(shares.flatten(1, 2), visit.value.flatten(0, 1))
        return mixed.view(batch, self.heads, tokens, directions, -1).permute(0, 2, 3, 1, 4).flatten(3)

    def carry_to_exit(self, visit: Visit, tangents: Tensor, attended: Tensor) -> Tensor:
        """The tangents of the leaving tokens, from those of the entering ones and of the heads' outputs."""
        gains, slopes = visit.gains, _gelu_slope(visit.hidden)[:, :, None]
        tangents = torch.addcmul(tangents, self.merge.carry(attended), gains[:, :, 2:3])
        if tangents.shape[2] < 0.7 * tangents.shape[3]:
            inward = carry_through_norm(visit.middle, tangents).mul_(gains[:, :, 4:5])
            return tangents.addcmul_(self.down.carry(self.up.carry(inward).mul_(slopes)), gains[:, :, 5:6])
        # With this many directions, one W × W matrix for each token costs less than two wide layers.
        matrices = self.down.carry(self.up.weight.T.contiguous() * slopes).mul_(gains[:, :, 5:6])
        return tangents.add_(carry_through_norm(visit.middle, tangents).mul_(gains[:, :, 4:5]) @ matrices)

    def pull_back(self, visit: Visit, covectors: Tensor) -> tuple[Tensor, Tensor]:
        """The transpose of `carry_to_exit`: covectors on the entering tokens, and on the heads' outputs."""
        gains = visit.gains
        hidden = (covectors * gains[:, :, 5:6]) @ self.down.weight * _gelu_slope(visit.hidden)[:, :, None]
        covectors = covectors + carry_through_norm(visit.middle, hidden @ self.up.weight * gains[:, :, 4:5])
        return covectors, (covectors * gains[:, :, 2:3]) @ self.merge.weight


def _gelu_slope(a: Tensor) -> Tensor:
    return (1 + torch.erf(a * math.sqrt(0.5))) / 2 + a * torch.exp(a.square() / -2) / math.sqrt(2 * math.pi)
