"""The whole model: noise → flow map → warp → stiff stage → positions, with the exact likelihood."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from openmmfalcon.flow.grids import time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.networks import TorusNetwork
from openmmfalcon.flow.spaces import Torus
from openmmfalcon.model.constraint_measure import ConstraintMeasure
from openmmfalcon.model.design import Design
from openmmfalcon.model.placement import Placement
from openmmfalcon.model.stiff import StiffStage
from openmmfalcon.model.warp import TorsionWarp
from openmmfalcon.molecule.coordinates import DIHEDRAL
from openmmfalcon.molecule.held import HeldCheck
from openmmfalcon.molecule.molecule import Molecule


class Proposal(nn.Module):
    """Proposes conformations such that the mean of sign · exp(−u − log_q) is Z. TorchScript can script it."""

    def __init__(self, design: Design, molecule: Molecule, sites: nn.Module, generator: torch.Generator) -> None:
        super().__init__()
        self.n_soft, self.n_stiff = len(design.zmatrix.soft), len(design.zmatrix.stiff)
        self.n_noise, self.n_particles = self.n_soft + self.n_stiff, molecule.n_particles
        self.batch_on_cpu = 4096 if self.n_noise <= 64 else 2048 if self.n_noise <= 128 else 1024
        network = TorusNetwork(self.n_soft, design.flow_width, design.flow_depth, design.flow_harmonics, generator)
        self.flow = FlowMap(Torus(self.n_soft), network)
        self.warp = TorsionWarp(design, generator)
        self.placement = Placement(design.zmatrix, molecule.n_particles, molecule.constraints)
        self.stiff = StiffStage(design, generator)
        self.constraint_measure = ConstraintMeasure(sorted(molecule.constraints), molecule.masses)
        self.is_held = HeldCheck(molecule.held)
        self.sites = sites
        dihedrals = [design.zmatrix.is_angle(each, DIHEDRAL) for each in design.zmatrix.stiff]
        self.stiff_dihedrals = nn.Buffer(torch.tensor(dihedrals).nonzero()[:, 0], persistent=False)
        self.soft_neighbours = nn.Buffer(torch.tensor(design.soft_near_soft, dtype=torch.long), persistent=False)
        self.times = nn.Buffer(time_grid(1), persistent=False)
        self.float()

    def forward(self, noise: Tensor, times: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Positions (B, N, 3) in nm, log_q (B,) and sign (B,), from standard normal noise (B, soft + stiff).

        log_q is +∞ for a draw outside the held configuration or the coordinates' domain.
        """
        torsions, log_q_soft, sign = self.torsions(noise[:, : self.n_soft], self.times if times is None else times)
        positions, log_q_stiff = self.completed(torsions, noise[:, self.n_soft :].T.contiguous())
        return positions, log_q_soft + log_q_stiff, sign

    def completed(self, torsions: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Positions (B, N, 3) from torsions (d, B) and stiff noise (n, B), and their log density given the torsions."""
        whitened, log_q = self.stiff(noise, self.stiff.condition(torsions))
        positions, log_measure = self.conformations(torsions, whitened)
        return self.sites(positions), log_q - log_measure

    def torsions(self, noise: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Soft coordinates (d, B) from normal noise (B, d), with their log density and sign."""
        if self.n_soft == 0:
            return noise.T, noise.new_zeros(noise.shape[0]), noise.new_ones(noise.shape[0])
        points, log_abs_det, sign = self.flow(math.pi * torch.erf(noise * math.sqrt(0.5)), times)
        torsions, log_density = self.warped(points)
        return torsions, log_density - log_abs_det, sign

    def warped(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Soft coordinates (d, B) from points (B, d) of the flow map's torus, and the warp's log density."""
        return self.warp((points.T / (2 * math.pi) + 0.5).contiguous())

    def measure(self, positions: np.ndarray | Tensor) -> tuple[Tensor, Tensor]:
        """The soft (d, B) and stiff (n, B) coordinates of positions (B, N, 3)."""
        atoms = positions if isinstance(positions, Tensor) else self.stiff.centre.new_tensor(positions)
        coordinates = self.placement.measure(atoms.to(self.stiff.centre).permute(1, 2, 0))
        # A dihedral about three atoms in a line has no value.
        coordinates = coordinates.nan_to_num()
        return coordinates[: self.n_soft], coordinates[self.n_soft :]

    def conformations(self, torsions: Tensor, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Atom positions (B, N, 3), and the log of the target's measure per unit of (θ, y): −∞ where it has none."""
        offsets = self.stiff.cholesky @ whitened
        positions, log_volume = self.placement(torch.cat([torsions, self.stiff.centre + offsets]))
        log_measure = log_volume + self.constraint_measure(positions) + self.stiff.cholesky.diagonal().log().sum()
        # A stiff dihedral more than half a turn from its centre would count a conformation twice.
        once = (offsets.detach().index_select(0, self.stiff_dihedrals).abs() < math.pi).all(0)
        inside = self.is_held(positions.detach()) & once & log_measure.isfinite()
        return positions.permute(2, 0, 1).contiguous(), log_measure.masked_fill(~inside, -math.inf)
