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
    normal, _, gain = torch.native_layer_norm(h, [h.shape[2]], None, None, 1e-6)
    removed = torch.stack([torch.ones_like(h), normal], 2)
    parts = (removed @ tangents.transpose(2, 3)).transpose(2, 3)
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

    def carry_to_exit(self, visit: Visit, tangents: Tensor, projected: Tensor) -> Tensor:
        """The tangents of the leaving tokens, from those of the entering ones and of `carry_to_attention`."""
        gains, slopes = visit.gains, _gelu_slope(visit.hidden)[:, :, None]
        tangents = torch.addcmul(tangents, self.merge.carry(self._attend(visit, projected)), gains[:, :, 2:3])
        inward = carry_through_norm(visit.middle, tangents).mul_(gains[:, :, 4:5])
        if tangents.shape[2] < 0.7 * tangents.shape[3]:
            return tangents.addcmul_(self.down.carry(self.up.carry(inward).mul_(slopes)), gains[:, :, 5:6])
        # With this many directions, one W × W matrix for each token costs less than two wide layers.
        matrices = self.down.carry(self.up.weight.T.contiguous() * slopes)
        return tangents.addcmul_(inward @ matrices, gains[:, :, 5:6])

    def read_out(self, visit: Visit, tangents: Tensor, covectors: Tensor) -> Tensor:
        """Each leaving token's tangents times its own few `covectors` (B, N, C, W), as (B, N, C, D).

        The covectors go backwards through the block to meet the entering `tangents`, so no wide layer sees those.
        """
        gains, attention = visit.gains, visit.attention.transpose(1, 2)[:, :, None]
        hidden = (covectors * gains[:, :, 5:6]) @ self.down.weight * _gelu_slope(visit.hidden)[:, :, None]
        covectors = covectors + carry_through_norm(visit.middle, hidden @ self.up.weight * gains[:, :, 4:5])
        # Token i reads token j through head h; c counts the covectors, and e a head's features.
        on_heads = ((covectors * gains[:, :, 2:3]) @ self.merge.weight).unflatten(3, [self.heads, -1])
        on_scores = torch.einsum("biche,bhje->bichj", on_heads, visit.value) * attention
        on_scores = on_scores - on_scores.sum(4, keepdim=True) * attention
        to_query, to_key, to_value = self.project.weight.unflatten(0, [3, self.heads, -1]).unbind()
        on_query = torch.einsum("bichj,bhje->biche", on_scores, visit.key * self.query_scale).flatten(3)
        by_key = torch.einsum("bhie,hew->bihw", visit.query, to_key)[:, :, None]
        by_value = torch.einsum("biche,hew->bichw", on_heads, to_value)
        shares = torch.cat([on_scores, attention.expand_as(on_scores)], 3).transpose(3, 4)
        on_tokens = shares @ torch.cat([by_key.expand_as(by_value), by_value], 3)
        on_tokens.diagonal(0, 1, 3).add_((on_query @ to_query.flatten(0, 1)).permute(0, 2, 3, 1))
        inward = carry_through_norm(visit.entering, tangents).mul_(gains[:, :, 1:2]).transpose(1, 2).flatten(2)
        through_attention = on_tokens.flatten(3).flatten(1, 2) @ inward.transpose(1, 2)
        return covectors @ tangents.transpose(2, 3) + through_attention.unflatten(1, [tangents.shape[1], -1])

    def _attend(self, visit: Visit, projected: Tensor) -> Tensor:
        """The tangents of the heads' outputs. Only here do the tokens mix."""
        batch, tokens, directions = projected.shape[:3]
        query, key, value = projected.unflatten(3, [3, self.heads, -1]).permute(3, 0, 4, 1, 2, 5).unbind()
        rows = [batch * self.heads, tokens * directions, -1]
        by_query = (visit.key * self.query_scale).flatten(0, 1) @ query.reshape(rows).transpose(1, 2)
        by_key = visit.query.flatten(0, 1) @ key.reshape(rows).transpose(1, 2)
        # At [head, j, i, direction], where token i reads token j. With the directions last, every loop is long.
        pairs, attention = [-1, tokens, tokens, directions], visit.attention.flatten(0, 1)
        read = attention.transpose(1, 2)[:, :, :, None]
        shares = by_query.view(pairs).add_(by_key.view(pairs).transpose(1, 2)).mul_(read)
        shares.addcmul_(shares.sum(1, keepdim=True), read, value=-1)
        mixed = (attention @ value.reshape(batch * self.heads, tokens, -1)).view(rows)
        mixed.baddbmm_(shares.flatten(2).transpose(1, 2), visit.value.flatten(0, 1))
        return mixed.view(batch, self.heads, tokens, directions, -1).permute(0, 2, 3, 1, 4).flatten(3)


def _gelu_slope(a: Tensor) -> Tensor:
    return (1 + torch.erf(a * math.sqrt(0.5))) / 2 + a * torch.exp(a.square() / -2) / math.sqrt(2 * math.pi)
