"""The networks that tell the stiff stage what the torsions imply."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from openmmfalcon.flow.parameters import uniform_parameter, zero_parameter
from openmmfalcon.model.design import Design
from openmmfalcon.model.walls import shape_walls
from openmmfalcon.model.warp import INPUT_HARMONICS, torsion_features

# Factors on the outputs set their learning rates: weights that feel the noise of clashes get the lowest.
_CONTACT_MEAN_GAIN, _WALL_GAIN = 0.25, 0.1


class Conditioning(NamedTuple):
    """Means (n, B), each coordinate's couplings and log width (n, m + 1, B), and the walls as in `shape_walls`."""

    mean: Tensor
    local: Tensor
    wall_directions: Tensor
    wall_curves: Tensor


class Conditioner(nn.Module):
    """Small networks of neighbouring torsions for local geometry, and one of all torsions for contacts.

    The gradients are dominated by clashes. Keeping most weights local keeps that noise out of them.
    """

    def __init__(self, design: Design, generator: torch.Generator) -> None:
        super().__init__()
        d, n, m = len(design.zmatrix.soft), len(design.near), len(design.near[0])
        each, width, site = 2 * INPUT_HARMONICS, design.stiff_width, design.site_width

        def blocks(lists: list[list[int]], size: int) -> Tensor:
            rows = [index * size + offset for indices in lists for index in indices for offset in range(size)]
            return nn.Buffer(torch.tensor(rows, dtype=torch.long), persistent=False)

        self.site_inputs, self.local_inputs = blocks(design.soft_near_soft, each), blocks(design.soft_near_stiff, site)
        inputs = len(self.site_inputs) // max(d, 1)
        self.site_first = uniform_parameter((d, 2 * site, inputs), inputs // 6, generator)
        self.site_bias = uniform_parameter((d, 2 * site, 1), 2, generator)
        self.site_second = uniform_parameter((d, site, 2 * site), site // 2, generator)
        self.local_weight = zero_parameter((n, m + 2, len(self.local_inputs) // n))
        self.local_bias = zero_parameter((n, m + 2, 1))

        self.first_weight = uniform_parameter((width, each * d), each * d // 4, generator)
        self.first_bias = uniform_parameter((width, 1), 2, generator)
        self.second_weight = uniform_parameter((width, width), width // 2, generator)
        self.second_bias = uniform_parameter((width, 1), width, generator)
        self.last_weight = uniform_parameter((1 + design.walls, n + 3, width), width * n // 16, generator)
        self.last_weight.data[0] = 0
        self.last_bias = uniform_parameter((1 + design.walls, n + 3, 1), n // 16, generator)
        self.last_bias.data[0] = 0
        reach = torch.tensor([*design.reach, 1.0, 1.0, 1.0])[:, None]
        self.gain = nn.Buffer(
            torch.tensor([_CONTACT_MEAN_GAIN] + [_WALL_GAIN] * design.walls)[:, None, None] * reach, persistent=False
        )

    def forward(self, torsions: Tensor) -> Conditioning:
        """Evaluate at torsions (d, B)."""
        features = torsion_features(torsions)
        local_mean, local = self._local(features)
        outputs = self._contacts(features)
        mean, walls = outputs.split([1, outputs.shape[0] - 1])
        directions, curves = shape_walls(walls)
        return Conditioning(mean[0, :-3].add(local_mean, alpha=5), local, directions, curves)

    def _local(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each torsion's site sums up its neighbourhood, and each stiff coordinate reads the nearest sites."""
        seen = _blocks_for(self.site_first, features, self.site_inputs)
        sites = (self.site_second @ silu(torch.baddbmm(self.site_bias, self.site_first, seen))).flatten(0, 1)
        seen = _blocks_for(self.local_weight, sites, self.local_inputs)
        outputs = torch.baddbmm(self.local_bias, self.local_weight, seen, beta=0.4, alpha=0.2)
        mean, rest = outputs.split([1, outputs.shape[1] - 1], 1)
        return mean[:, 0], rest

    def _contacts(self, features: Tensor) -> Tensor:
        """(1 + walls, n + 3, B): a mean in the first n rows of the first block, and then the walls."""
        hidden = silu(torch.addmm(self.first_bias, self.first_weight, features))
        hidden = hidden + silu(torch.addmm(self.second_bias, self.second_weight, hidden))
        bias, weight = (self.last_bias * self.gain).flatten(0, 1), (self.last_weight * self.gain).flatten(0, 1)
        return torch.addmm(bias, weight, hidden).unflatten(0, self.last_bias.shape[:2])


def _blocks_for(weight: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    """These rows of `values` (·, B), grouped as the inputs (K, i, B) of the weights (K, o, i)."""
    return values.index_select(0, rows).view(weight.shape[0], weight.shape[2], values.shape[1])
