"""The FALCON paper's network: a diffusion transformer (Peebles and Xie, 2023) with one token for each point."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from openmmfalcon.flow.blocks import Block, Linear, carry_through_norm, normalise
from openmmfalcon.flow.parameters import uniform_parameter
from openmmfalcon.flow.spaces import CentredPoints

_FREQUENCIES = 8
# Numbers in the widest tangent of a chunk: 4 MB for a processor's caches, and 512 MB to keep a GPU busy.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**20, 2**27


class _TimeEmbedding(nn.Module):
    """An MLP on waves in ln(1.01 − t), since stiff coordinates take shape in the last few percent of the time."""

    def __init__(self, conditioning: int, generator: torch.Generator) -> None:
        super().__init__()
        rates = torch.arange(1, _FREQUENCIES + 1, dtype=torch.float32) * (math.pi / 2 / math.log(101))
        self.rates = nn.Buffer(rates, persistent=False)
        self.first = Linear(2 * _FREQUENCIES, conditioning, generator)
        self.second = Linear(conditioning, conditioning, generator)

    def forward(self, t: Tensor) -> Tensor:
        # An adaptive solver may step past t = 1.
        phases = (1.01 - t.to(self.rates).reshape(-1, 1)).clamp_min(1e-3).log() * self.rates
        return self.second(silu(self.first(torch.cat([phases.cos(), phases.sin()], 1))))


class DiT(nn.Module):
    """u(x, s, t) on the 3N − 3 coordinates of N centred points. It starts at u = 0, and TorchScript can script it.

    Its last layer reads a layer norm, so u is bounded in x, and every jump has degree one.

    Attributes:
        cost: The multiply-adds of one pass for one sample.
    """

    def __init__(
        self, n_points: int, width: int, blocks: int, heads: int, conditioning: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.points = CentredPoints(n_points)
        self.embed = Linear(3, width, generator)
        self.identities = uniform_parameter((n_points, width), 1, generator)
        self.start, self.end = _TimeEmbedding(conditioning, generator), _TimeEmbedding(conditioning, generator)
        self.blocks: Any = nn.ModuleList(Block(width, heads, conditioning, generator) for _ in range(blocks))
        self.modulation, self.head = Linear(conditioning, 2 * width), Linear(width, 3)
        self.cost = n_points * blocks * width * (12 * width + 2 * n_points)
        widest = n_points * self.points.dimension * max(4 * width, heads * n_points)
        self._rows_on_cpu, self._rows_on_gpu = max(1, _CHUNK_ON_CPU // widest), max(1, _CHUNK_ON_GPU // widest)

    def forward(self, x: Tensor, s: Tensor, t: Tensor) -> Tensor:
        h, condition = self._tokens(x), self._condition(s, t)
        for block in self.blocks:
            h = block(h, condition).leaving
        return self._read(h, condition)[0]

    def with_jacobian(self, x: Tensor, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        condition = self._condition(s, t)
        rows = self._rows_on_cpu if x.is_cpu else self._rows_on_gpu
        u, jacobian = torch.empty_like(x), x.new_empty([x.shape[0], x.shape[1], x.shape[1]])
        for start in range(0, x.shape[0], rows):
            stop = start + rows
            part = self._carry_tangents(x[start:stop], condition if len(condition) == 1 else condition[start:stop])
            u[start:stop], jacobian[start:stop] = part
        return u, jacobian

    def rescale(self, factor: float) -> None:
        with torch.no_grad():
            for parameter in self.head.parameters():
                parameter.mul_(factor)

    def _tokens(self, x: Tensor) -> Tensor:
        return self.embed(self.points(x)) + self.identities

    def _condition(self, s: Tensor, t: Tensor) -> Tensor:
        return silu(self.start(s) + self.end(t))

    def _read(self, h: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """u, and the scale (B or 1, 1, W) of the last layer norm."""
        shift, scale = self.modulation(condition)[:, None].chunk(2, 2)
        return self.points.coordinates(self.head(torch.addcmul(shift, normalise(h), 1 + scale))), 1 + scale

    def _spread(self, own: Tensor) -> Tensor:
        """Tangents along all coordinates, from each token's (B, N, 3, ·) along its own point's three."""
        return (self.points.basis[:, :, None, None] * own[:, :, None]).flatten(2, 3)

    def _carry_tangents(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, with all 3N − 3 tangents at once.

        Before the first attention a token depends only on its own point, and after the last it moves only that point.
        So both ends need only three directions: the first goes forwards, and the last block backwards from the head.
        """
        h = self._tokens(x)
        own = self.embed.weight.T.expand(h.shape[0], h.shape[1], 3, h.shape[2])
        tangents, u = self._spread(own), x
        for index, block in enumerate(self.blocks):
            visit = block(h, condition)
            h = visit.leaving
            if index == len(self.blocks) - 1:
                u, scale = self._read(h, condition)
                tangents = block.read_out(visit, tangents, carry_through_norm(h, (self.head.weight * scale)[:, None]))
            elif index == 0:
                tangents = block.carry_to_exit(visit, tangents, self._spread(block.carry_to_attention(visit, own)))
            else:
                tangents = block.carry_to_exit(visit, tangents, block.carry_to_attention(visit, tangents))
        return u, (self.points.basis.T @ tangents.flatten(2)).view(-1, x.shape[1], x.shape[1])
