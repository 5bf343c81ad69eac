"""Places a System's virtual sites, differentiably and in a module that TorchScript can script."""

import graphlib
from typing import NamedTuple

import openmm
import torch
from torch import Tensor, nn

from openmmfalcon.energy.stage import plain
from openmmfalcon.errors import FalconError


class VirtualSites(nn.Module):
    """Fills the virtual sites' rows of (B, N, 3) positions, whatever they held.

    Every kind of site is o + p₁x + p₂y + p₃z, where o, x and y are weighted sums of its parents and z = x × y.
    For a `LocalCoordinatesSite` the three axes are first made orthonormal.
    """

    sites: Tensor
    parents: Tensor
    weights: Tensor
    local: Tensor
    orthonormal: Tensor
    generations: list[int]

    def __init__(self, system: openmm.System) -> None:
        super().__init__()
        found = {i: system.getVirtualSite(i) for i in range(system.getNumParticles()) if system.isVirtualSite(i)}
        parents = {i: [site.getParticle(k) for k in range(site.getNumParticles())] for i, site in found.items()}
        # A site may stand on other sites, which must be placed first.
        sorter = graphlib.TopologicalSorter({i: [k for k in parents[i] if k in found] for i in found})
        sorter.prepare()
        order: list[int] = []
        self.generations = [0]
        while ready := sorter.get_ready():
            order += ready
            self.generations.append(len(order))
            sorter.done(*ready)
        self.count = len(order)

        width = max(map(len, parents.values()), default=0)
        frames = [_frame(found[i]) for i in order]
        with torch.inference_mode(False):
            buffers = {
                "sites": torch.tensor(order, dtype=torch.long),
                "parents": torch.tensor([(parents[i] * width)[:width] for i in order], dtype=torch.long),
                "weights": torch.tensor(
                    [[[*row, *[0.0] * (width - len(row))] for row in frame.weights] for frame in frames],
                    dtype=torch.float64,
                ),
                "local": torch.tensor([frame.local for frame in frames], dtype=torch.float64),
                "orthonormal": torch.tensor([frame.orthonormal for frame in frames], dtype=torch.bool),
            }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        for generation in range(len(self.generations) - 1):
            start, stop = self.generations[generation], self.generations[generation + 1]
            weights = self.weights[start:stop].to(positions.dtype)
            origin, x, y = torch.einsum("sap,bspc->absc", weights, positions[:, self.parents[start:stop]]).unbind(0)
            z = torch.linalg.cross(x, y)
            frame = nn.functional.normalize(torch.stack([x, torch.linalg.cross(z, x), z], dim=2), dim=-1)
            axes = torch.where(self.orthonormal[start:stop, None, None], frame, torch.stack([x, y, z], dim=2))
            placed = origin + (self.local[start:stop, :, None].to(positions.dtype) * axes).sum(2)
            positions = positions.index_copy(1, self.sites[start:stop], placed)
        return positions


class _Frame(NamedTuple):
    weights: list[list[float]]  # of the parents in o, x and y; missing ones are zero
    local: list[float]
    orthonormal: bool = False


def _frame(site: openmm.VirtualSite) -> _Frame:
    if isinstance(site, openmm.TwoParticleAverageSite | openmm.ThreeParticleAverageSite):
        return _Frame([[site.getWeight(k) for k in range(site.getNumParticles())], [], []], [0.0, 0.0, 0.0])
    if isinstance(site, openmm.OutOfPlaneSite):
        local = [site.getWeight12(), site.getWeight13(), plain(site.getWeightCross())]
        return _Frame([[1.0], [-1.0, 1.0], [-1.0, 0.0, 1.0]], local)
    if isinstance(site, openmm.LocalCoordinatesSite):
        weights = [list(site.getOriginWeights()), list(site.getXWeights()), list(site.getYWeights())]
        return _Frame(weights, list(plain(site.getLocalPosition())), orthonormal=True)
    raise FalconError(
        f"A {type(site).__name__} does not move with the molecule. Remove it, or use an average, out-of-plane or "
        "local-coordinates site."
    )
