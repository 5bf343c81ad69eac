"""The FALCON paper's model: noise → jumps of a DiT on centred coordinates → positions, with the exact likelihood."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from openmmfalcon.errors import FalconError
from openmmfalcon.flow.dit import DiT
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.preimages import preimage
from openmmfalcon.flow.spaces import CentredPoints, Euclidean
from openmmfalcon.molecule.held import HeldCheck
from openmmfalcon.molecule.molecule import Molecule

_JACOBIAN_ENTRIES = 2**25
# Multiply-adds of one jump of a batch on a CPU, which keep it to a few seconds at most.
_WORK_IN_A_BATCH = 2e10
# A thousandth of the molecule's size, and far less than a bond's thermal width.
_NEAR_ENOUGH = 1e-3


@dataclass(frozen=True)
class CartesianDesign:
    """The shape of a Cartesian model. The default sizes are the paper's.

    Attributes:
        atoms: The particle of each token. Virtual sites have none.
        scale: The length in nm of a unit of the flow map's coordinates.
    """

    atoms: list[int]
    scale: float
    width: int = 192
    blocks: int = 6
    heads: int = 6
    conditioning: int = 64

    @classmethod
    def of(cls, molecule: Molecule, **sizes: int) -> "CartesianDesign":
        """With the scale that gives the start structure's coordinates the noise's variance."""
        positions = molecule.positions[list(molecule.atoms)]
        variance = np.square(positions - positions.mean(0)).sum() / (positions.size - 3)
        return cls(list(molecule.atoms), math.sqrt(variance), **sizes)


class CartesianProposal(nn.Module):
    """Proposes conformations such that the mean of sign · exp(−u − log_q) is Z. TorchScript can script it.

    Its draws are centred and randomly oriented, so their integral holds the rotations already. Moving all N atoms by
    c moves an orthonormal coordinate by √N c, so a unit volume of translation is N^(3/2) in that basis.
    """

    def __init__(
        self, design: CartesianDesign, molecule: Molecule, sites: nn.Module, generator: torch.Generator
    ) -> None:
        super().__init__()
        if molecule.constraints:
            raise FalconError(
                f"The System has {len(molecule.constraints)} constraints, and the Cartesian architecture moves every "
                'atom freely. Create the System with constraints=None, or use architecture="internal".'
            )
        n = len(design.atoms)
        self.points = CentredPoints(n)
        self.n_noise, self.n_particles = self.points.dimension, molecule.n_particles
        network = DiT(n, design.width, design.blocks, design.heads, design.conditioning, generator)
        self.flow = FlowMap(Euclidean(self.n_noise), network)
        self.is_held, self.sites = HeldCheck(molecule.held), sites
        self.scale, self.cost = design.scale, network.cost
        self.log_volume = self.n_noise * math.log(design.scale) + 1.5 * math.log(n)
        self.atoms = nn.Buffer(torch.tensor(design.atoms), persistent=False)
        self.times = nn.Buffer(time_grid(1), persistent=False)
        self.batch_on_cpu = 2 ** min(max(int(math.log2(_WORK_IN_A_BATCH / (self.cost * self.n_noise))), 2), 11)
        self._rows = max(1, _JACOBIAN_ENTRIES // self.n_noise**2)

    def forward(self, noise: Tensor, times: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Positions (B, N, 3) in nm, log_q (B,) and sign (B,), from standard normal noise (B, 3 · atoms − 3).

        log_q is +∞ for a draw outside the held configuration.
        """
        grid = (self.times if times is None else times).to(noise)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips the block only under this condition alone)
            if _is_rounded(noise):
                return tuple(part.float() for part in copy.deepcopy(self).double()(noise.double(), grid))
        parts = [self.flow(chunk, grid) for chunk in noise.split(self._rows)]
        positions = self.positions(torch.cat([part[0] for part in parts]))
        log_q = self.flow.space.log_density(noise) - torch.cat([part[1] for part in parts]) - self.log_volume
        inside = self.is_held(positions.permute(1, 2, 0))
        return positions, log_q.masked_fill(~inside, math.inf), torch.cat([part[2] for part in parts])

    @torch.no_grad()
    def log_q_at(self, x: Tensor, times: Tensor) -> Tensor:
        """log_q (B,) at points (B, d) that the model did not draw. It is −∞ where no unfolded way there is found."""
        if _is_rounded(x):
            return copy.deepcopy(self).double().log_q_at(x.double(), times).float()
        positions, log_q, sign = self(preimage(self.flow, x, times.to(x)), times)
        miss = (positions - self.positions(x)).abs().amax((1, 2)) / self.scale
        return log_q.where((miss < _NEAR_ENOUGH) & (sign > 0), -math.inf)

    def positions(self, x: Tensor) -> Tensor:
        """Positions (B, N, 3) in nm, virtual sites included, at points (B, d) of the flow map's space."""
        empty = x.new_zeros([x.shape[0], self.n_particles, 3])
        return self.sites(empty.index_copy(1, self.atoms, self.scale * self.points(x)))

    def measure(self, positions: np.ndarray) -> Tensor:
        """The points (B, d) of positions (B, N, 3), on the model's device."""
        # Centring in double precision keeps the digits of a molecule that has drifted far from the origin.
        atoms = positions[:, self.atoms.tolist()].astype(np.float64)
        centred = torch.from_numpy((atoms - atoms.mean(1, keepdims=True)) / self.scale)
        return self.points.coordinates(centred.to(self.points.basis))


def _is_rounded(x: Tensor) -> bool:
    """Whether the user has let torch multiply `x` in TF32 or bfloat16, which would move the log-weights."""
    if x.dtype != torch.float32:
        return False
    convolutions = getattr(torch.backends.mkldnn, "conv", None)  # New in torch 2.9.
    if torch.is_autocast_enabled(x.device.type) or (convolutions and convolutions.fp32_precision in ("bf16", "tf32")):
        return True
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # It was set for one back end.
        return True
