"""The factor by which constrained dynamics weights a conformation."""

import networkx as nx
import numpy as np
import torch
from torch import Tensor, nn


class ConstraintMeasure(nn.Module):
    """ln √(det G / ∏ G_kk), with G = ∇σᵀ M⁻¹ ∇σ and σ the constrained lengths.

    G has one block for each cluster of constraints that share atoms. Blocks are padded to one size with the identity.
    """

    def __init__(self, pairs: list[tuple[int, int]], masses: np.ndarray) -> None:
        super().__init__()
        graph = nx.Graph(pairs)
        clusters = [list(graph.edges(sorted(atoms))) for atoms in nx.connected_components(graph) if len(atoms) > 2]
        size = max(map(len, clusters), default=0)
        ends = np.zeros((2, len(clusters), size), dtype=np.int64)
        coupling = np.tile(np.eye(size), (len(clusters), 1, 1))
        for index, cluster in enumerate(clusters):
            ends[:, index] = np.transpose(cluster + cluster[:1] * (size - len(cluster)))
            atoms = sorted({atom for pair in cluster for atom in pair})
            incidence = np.array([[(atom == i) - (atom == j) for atom in atoms] for i, j in cluster])
            gradients = incidence / np.sqrt(masses[atoms])
            gradients /= np.linalg.norm(gradients, axis=1, keepdims=True)
            coupling[index, : len(cluster), : len(cluster)] = gradients @ gradients.T
        self.ends = nn.Buffer(torch.from_numpy(ends), persistent=False)
        self.coupling = nn.Buffer(torch.tensor(coupling[..., None], dtype=torch.float32), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        """The log factor (B,) at positions (N, 3, B)."""
        total = positions.new_zeros(positions.shape[2])
        if self.ends.numel() == 0:
            return total
        bonds = positions[self.ends[0]] - positions[self.ends[1]]
        bonds = bonds * bonds.square().sum(2, keepdim=True).rsqrt()
        x, y, z = bonds.unbind(2)
        matrix = self.coupling * (x[:, None] * x[:, :, None] + y[:, None] * y[:, :, None] + z[:, None] * z[:, :, None])
        # The blocks are positive definite, so elimination needs no pivoting and runs across the batch.
        for _ in range(self.ends.shape[2]):
            total = total + matrix[:, 0, 0].log().sum(0)
            matrix = matrix[:, 1:, 1:] - matrix[:, 1:, :1] * (matrix[:, :1, 1:] / matrix[:, :1, :1])
        return total / 2
