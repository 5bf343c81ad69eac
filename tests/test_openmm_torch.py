"""Against the real openmm-torch plugin. `.ci/openmm-torch` installs it, and there these tests cannot be skipped."""

import copy
import math
import os

import numpy as np
import openmm
import pytest
import torch
from biases import check_force
from exact import KT, assert_agrees, chain_free_energy, degrees
from molecules import chain
from openmm import app

from openmmfalcon import BatchedEnergy, FalconError, FalconSampler
from openmmfalcon.io.scripting import without_deprecation_warnings
from openmmfalcon.molecule.geometry import dihedral

if os.environ.get("REQUIRE_OPENMM_TORCH"):
    import openmmtorch
else:
    openmmtorch = pytest.importorskip("openmmtorch")


class Torsion(torch.nn.Module):
    """The torsion energy of `chain(4)`, with its barrier as a global parameter."""

    def forward(self, positions, barrier):
        a, b, c = positions.diff(dim=0).unbind()
        m, n = torch.linalg.cross(a, b), torch.linalg.cross(b, c)
        return barrier / 2 * (1 + torch.cos(3 * torch.atan2(b.norm() * a.dot(n), m.dot(n))))


class WholeChain(torch.nn.Module):
    """All of `chain(4)`'s energy. Like many machine-learned potentials, it finds its own forces by autograd."""

    def __init__(self):
        super().__init__()
        self.torsion = Torsion()
        self.stiffness = torch.nn.Parameter(torch.tensor(5e4))

    def forward(self, positions, barrier):
        x = positions.detach().requires_grad_()
        bonds = x.diff(dim=0)
        angles = torch.acos(-torch.cosine_similarity(bonds[:-1], bonds[1:]))
        energy = self.stiffness / 2 * (bonds.norm(2, 1) - 0.2).square().sum()
        energy = energy + 50 * (angles - 1.9).square().sum() + self.torsion(x, barrier)
        gradient = torch.autograd.grad([energy], [x])[0]
        assert gradient is not None
        return energy.detach(), -gradient


def torch_chain(module):
    """`chain(4)` with the module in place of what it computes, and a topology for the bonds."""
    system, _, positions = chain(4, barrier=0)
    with without_deprecation_warnings():
        force = openmmtorch.TorchForce(torch.jit.script(module()))
    force.addGlobalParameter("barrier", 4.0)
    if module is WholeChain:
        force.setOutputsForces(True)
        while system.getNumForces():
            system.removeForce(0)
    system.addForce(force)
    topology = app.Topology()
    residue = topology.addResidue("MOL", topology.addChain())
    atoms = [topology.addAtom(f"B{i}", None, residue) for i in range(4)]
    for i in range(3):
        topology.addBond(atoms[i], atoms[i + 1])
    return system, topology, positions


@pytest.mark.parametrize("module", [Torsion, WholeChain])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_torch_force_is_scored_as_its_plain_twin(module, mode):
    system, _, positions = torch_chain(module)
    batch = positions + np.random.default_rng(0).normal(0, 0.02, (20, 4, 3))
    with mode():
        found, expected = BatchedEnergy(system), BatchedEnergy(chain(4)[0], energy="context")
        assert found.energies(batch)._value == pytest.approx(expected.energies(batch)._value, abs=1e-3)
        assert found.forces(batch)._value == pytest.approx(expected.forces(batch)._value, abs=0.05)


@pytest.mark.parametrize("module", [Torsion, WholeChain])
def test_a_torch_force_is_sampled_with_the_contexts_parameters(module, cache_folder):
    system, topology, positions = torch_chain(module)
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatformByName("Reference"))
    context.setParameter("barrier", 9.0)
    sampler = FalconSampler(context, positions, topology=topology, seed=0).train(time_limit=4)
    ensemble = sampler.sample(4000, refine=False)
    assert_agrees(ensemble.free_energy(), chain_free_energy(4, barrier=9.0), 0.1)
    phi = np.linspace(-math.pi, math.pi, 1000, endpoint=False)
    expected = np.average(np.cos(3 * phi), weights=np.exp(-4.5 * np.cos(3 * phi) / KT))
    assert_agrees(ensemble.average(np.cos(3 * np.radians(degrees(ensemble, (0, 1, 2, 3))))), expected, 0.02)
    assert not list(cache_folder.glob("*.safetensors"))
    system.addForce(openmm.CMMotionRemover())
    with pytest.raises(FalconError, match="has changed"):
        sampler.sample(1)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_the_bias_is_a_torch_force_with_the_right_forces(dimension, periodic):
    assert isinstance(check_force("auto", dimension, periodic), openmmtorch.TorchForce)


def test_an_exported_model_gives_a_bias_that_crosses_barriers(tmp_path):
    system, _, positions = chain(4, barrier=50, angle_stiffness=500)
    FalconSampler(system, positions, seed=0).train(time_limit=1).export(tmp_path / "chain.pt")
    biased = copy.deepcopy(system)
    biased.addForce(FalconSampler.from_torchscript(system, tmp_path / "chain.pt", seed=0).bias_force(draws=50_000))
    integrator = openmm.LangevinMiddleIntegrator(300, 2, 0.01)
    integrator.setRandomNumberSeed(1)
    context = openmm.Context(biased, integrator, openmm.Platform.getPlatformByName("CPU"), {"Threads": "1"})
    context.setPositions(positions)
    wells = set()
    for _ in range(300):
        integrator.step(20)
        angle = dihedral(context.getState(getPositions=True).getPositions(asNumpy=True)._value, range(4))
        wells.add(angle // (math.tau / 3) % 3)
    assert len(wells) == 3
