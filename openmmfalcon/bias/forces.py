"""One tabulated bias as three kinds of OpenMM force, which agree to rounding.

A dihedral with the bond vectors a, b, c and the normals m = a × b, n = b × c is θ = atan2(|b| a · n, m · n). It has

    ∂θ/∂a = |b| m / m²,    ∂θ/∂c = |b| n / n²,    ∂θ/∂b = −((a · b) ∂θ/∂a + (c · b) ∂θ/∂c) / b².

Bonds are far shorter than a box, so rounding their fractional coordinates finds the nearest image in any box.
"""

import math
from importlib.util import find_spec
from typing import Literal, get_args

import numpy as np
import openmm
import torch
from torch import Tensor, nn

from openmmfalcon import arguments
from openmmfalcon.bias import spline
from openmmfalcon.errors import FalconError
from openmmfalcon.io.scripting import without_deprecation_warnings

Implementation = Literal["auto", "torch", "python", "custom"]


def choose_implementation(implementation: Implementation) -> Implementation:
    """The one that is meant, or a refusal if it is not installed."""
    arguments.check_choice(implementation, "implementation", get_args(Implementation))
    has_plugin, has_python = find_spec("openmmtorch") is not None, hasattr(openmm, "PythonForce")
    if implementation == "auto":
        return "torch" if has_plugin else "python" if has_python else "custom"
    if implementation == "torch" and not has_plugin:
        raise FalconError(
            "A TorchForce needs openmm-torch. Install it from conda-forge, or leave out `implementation`."
        )
    if implementation == "python" and not has_python:
        raise FalconError("A PythonForce needs OpenMM 8.5 or later. Upgrade, or leave out `implementation`.")
    return implementation


def make_force(torsions: np.ndarray, table: np.ndarray, periodic: bool, implementation: Implementation) -> openmm.Force:
    """The spline through `table`, in kJ/mol, of the dihedrals whose particles are `torsions` (d, 4)."""
    make = {"torch": _torch_force, "python": _python_force, "custom": _custom_force}
    force = make[choose_implementation(implementation)](torsions, table, periodic)
    force.setUsesPeriodicBoundaryConditions(periodic)
    force.setName("TorsionBias")
    return force


def _custom_force(torsions: np.ndarray, table: np.ndarray, periodic: bool) -> openmm.Force:
    particles, numbers = _renumbered(torsions)
    angles = ", ".join("dihedral(p{}, p{}, p{}, p{})".format(*each) for each in numbers + 1)
    force = openmm.CustomCompoundBondForce(len(particles), f"bias({angles})")
    closed = np.pad(table, (0, 1), mode="wrap")
    function = (openmm.Continuous1DFunction, openmm.Continuous2DFunction, openmm.Continuous3DFunction)[table.ndim - 1]
    sizes, limits = closed.shape if table.ndim > 1 else (), (-math.pi, math.pi) * table.ndim
    force.addTabulatedFunction("bias", function(*sizes, closed.ravel("F").tolist(), *limits, True))
    force.addBond(particles)
    return force


def _python_force(torsions: np.ndarray, table: np.ndarray, periodic: bool) -> openmm.Force:
    if not hasattr(openmm.PythonForce, "setParticles"):
        return openmm.PythonForce(BiasFunction(torsions, table, periodic))
    # From OpenMM 8.6 the water need not be copied at each step.
    particles, numbers = _renumbered(torsions)
    force = openmm.PythonForce(BiasFunction(numbers, table, periodic))
    force.setParticles(particles)
    return force


def _torch_force(torsions: np.ndarray, table: np.ndarray, periodic: bool) -> openmm.Force:
    from openmmtorch import TorchForce

    with without_deprecation_warnings():
        force = TorchForce(torch.jit.script(BiasModule(torsions, table)))
    force.setOutputsForces(True)
    return force


def _renumbered(torsions: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The particles that take part, and the torsions in terms of that list."""
    particles = np.unique(torsions)
    return particles.tolist(), particles.searchsorted(torsions)


def _bond_matrix(torsions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The P particles that take part, and the matrix (3d, P) from their positions to each torsion's a, b and c."""
    particles, numbers = _renumbered(torsions)
    return np.array(particles), np.diff(np.eye(len(particles))[numbers], axis=1).reshape(-1, len(particles))


class BiasFunction:
    """The callback of a PythonForce. For so few numbers, Python's floats are several times as fast as NumPy."""

    def __init__(self, torsions: np.ndarray, table: np.ndarray, periodic: bool) -> None:
        self.particles, self.to_bonds = _bond_matrix(torsions)
        self.coefficients, self.basis = spline.coefficients(table), spline.basis(len(table))
        self.nodes_per_radian = len(table) / math.tau
        self.periodic = periodic

    def __call__(self, state: openmm.State) -> tuple[float, np.ndarray]:
        positions = state.getPositions(asNumpy=True)._value
        bonds = self.to_bonds.dot(positions.take(self.particles, 0))
        if self.periodic:
            box = state.getPeriodicBoxVectors(asNumpy=True)._value
            if abs(bonds).max() > box.diagonal().min() / 2:
                bonds -= np.rint(bonds @ np.linalg.inv(box)) @ box
        cell, powers, gradients = [], [], []
        for vectors in bonds.reshape(-1, 9).tolist():
            angle, gradient = _dihedral(*vectors)
            node, t = divmod((angle + math.pi) * self.nodes_per_radian, 1)
            cell.append(slice(int(node), int(node) + 4))
            powers.append((1, t, t * t, t * t * t))
            gradients.append(gradient)
        values = self.coefficients[tuple(cell)]
        for splines in np.dot(powers, self.basis).reshape(-1, 4, 2):
            values = values.reshape(4, -1).T.dot(splines)
        # `values` is now indexed by one bit for each torsion, which is set for the derivative in it.
        pulls = [-values.item(1 << bit) for bit in reversed(range(len(cell)))]
        on_bonds = [pull * part for pull, gradient in zip(pulls, gradients, strict=True) for part in gradient]
        forces = np.zeros(positions.shape)
        forces[self.particles] = self.to_bonds.T.dot(np.array(on_bonds).reshape(-1, 3))
        return values.item(0), forces


def _dihedral(*vectors: float) -> tuple[float, tuple[float, ...]]:
    """θ, and its gradient in the nine components of a, b and c."""
    ax, ay, az, bx, by, bz, cx, cy, cz = vectors
    mx, my, mz = ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx
    nx, ny, nz = by * cz - bz * cy, bz * cx - bx * cz, bx * cy - by * cx
    length = math.hypot(bx, by, bz)
    angle = math.atan2(length * (ax * nx + ay * ny + az * nz), mx * nx + my * ny + mz * nz)
    if math.isnan(angle):
        raise FalconError("The biased atoms' positions are NaN: the simulation has blown up. Try a shorter time step.")
    u, v = length / (mx * mx + my * my + mz * mz), length / (nx * nx + ny * ny + nz * nz)
    p, s = -u * (ax * bx + ay * by + az * bz) / length**2, -v * (cx * bx + cy * by + cz * bz) / length**2
    return angle, (u * mx, u * my, u * mz, p * mx + s * nx, p * my + s * ny, p * mz + s * nz, v * nx, v * ny, v * nz)


class BiasModule(nn.Module):
    """The module of a TorchForce. It returns its own forces, which costs far less than a backward pass."""

    def __init__(self, torsions: np.ndarray, table: np.ndarray) -> None:
        super().__init__()
        particles, to_bonds = _bond_matrix(torsions)
        coefficients, axes = spline.coefficients(table), np.arange(table.ndim)[::-1]
        strides = len(coefficients) ** axes
        self.nodes_per_radian = len(table) / math.tau
        self.particles = nn.Buffer(torch.tensor(particles))
        self.to_bonds = nn.Buffer(torch.tensor(to_bonds))
        self.coefficients = nn.Buffer(torch.tensor(coefficients.ravel()))
        self.basis = nn.Buffer(torch.tensor(spline.basis(len(table))))
        self.exponents = nn.Buffer(torch.arange(4, dtype=torch.float64))
        self.strides = nn.Buffer(torch.tensor(strides))
        self.cell = nn.Buffer(torch.tensor(strides @ np.indices((4,) * table.ndim).reshape(table.ndim, -1)))
        self.derivatives = nn.Buffer(torch.tensor(2**axes))

    def forward(self, positions: Tensor, box: Tensor | None = None) -> tuple[Tensor, Tensor]:
        bonds = self.to_bonds.mm(positions.detach().index_select(0, self.particles).double())
        if box is not None:
            vectors = box.detach().double()
            bonds = bonds - torch.linalg.solve_triangular(vectors, bonds, upper=False, left=False).round().mm(vectors)
        bonds = bonds.view(-1, 3, 3)
        normals = torch.linalg.cross(bonds[:, :2], bonds[:, 1:])
        along = bonds.bmm(bonds[:, 1, :, None])
        length = along[:, 1].sqrt()
        m, n = normals.unbind(1)
        angles = torch.atan2((length * bonds[:, 0] * n).sum(1), (m * n).sum(1))

        places = (angles + math.pi) * self.nodes_per_radian
        values = self.coefficients.take(self.cell + (places.long() * self.strides).sum())
        for splines in places.frac()[:, None].pow(self.exponents).mm(self.basis).view(-1, 4, 2).unbind():
            values = values.view(4, -1).t().mm(splines)

        pulls = values.take(self.derivatives)[:, None] * -length
        ends = normals * (pulls[:, None] / normals.square().sum(2, keepdim=True))
        middle = (ends * along[:, ::2]).sum(1) / -along[:, 1]
        on_bonds = torch.stack([ends[:, 0], middle, ends[:, 1]], 1).view(-1, 3)
        forces = torch.zeros_like(positions).index_copy_(
            0, self.particles, self.to_bonds.t().mm(on_bonds).to(positions.dtype)
        )
        return values[0, 0].to(positions.dtype), forces
