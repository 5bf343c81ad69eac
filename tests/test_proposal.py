"""The model's likelihood is exact for any weights, so these tests use random ones."""

import math

import pytest
import torch
from molecules import generic
from openmm import app

from openmmfalcon.energy.virtual_sites import VirtualSites
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.model.designer import design_model
from openmmfalcon.model.proposal import Proposal
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot


def random_proposal(name, constraints=None):
    system, _, positions = generic(name, constraints)
    molecule = perceive(Snapshot(system, positions))
    generator = torch.Generator().manual_seed(0)
    proposal = Proposal(design_model(molecule), molecule, VirtualSites(system), generator).requires_grad_(False)
    for parameter in proposal.parameters():
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    proposal.stiff.centre.copy_(proposal.measure(molecule.positions[None])[1])
    proposal.stiff.cholesky.mul_(0.003)
    proposal.warp.place_knots(torch.randn(proposal.n_soft, 500, generator=generator).clamp(-3, 3))
    return proposal, generator


@pytest.fixture(scope="module")
def model():
    proposal, generator = random_proposal("ethylmethylamine")
    return proposal.double(), generator


def test_warp_has_the_density_that_it_reports(model):
    proposal, generator = model
    levels = torch.rand(proposal.n_soft, 200, generator=generator, dtype=torch.float64)
    torsions, log_density = proposal.warp(levels)
    assert log_density.std() > 0.3
    torch.testing.assert_close(proposal.warp.log_density(torsions), log_density)
    # The Jacobian is triangular.
    slopes = [(proposal.warp(levels + 1e-9 * step[:, None])[0] - torsions) / 1e-9 for step in torch.eye(len(levels))]
    torch.testing.assert_close(-torch.stack(slopes).diagonal().log().sum(1), log_density, atol=1e-3, rtol=0)


def test_warp_covers_the_whole_circle(model):
    proposal, _ = model
    ends = torch.tensor([0.0, 1.0], dtype=torch.float64).repeat(proposal.n_soft, 1)
    torch.testing.assert_close(proposal.warp(ends)[0], math.pi * (2 * ends - 1), atol=1e-6, rtol=0)


def test_stiff_stage_is_inverted_exactly_and_has_its_jacobian(model):
    proposal, generator = model
    stiff = proposal.stiff
    given = stiff.condition(torch.randn(proposal.n_soft, 1, generator=generator, dtype=torch.float64))
    noise = torch.randn(proposal.n_stiff, 1, generator=generator, dtype=torch.float64)
    whitened, log_q = stiff(noise, given)
    torch.testing.assert_close(stiff.inverse(whitened, given), (noise, log_q))
    jacobian = torch.autograd.functional.jacobian(lambda e: stiff(e[:, None], given)[0][:, 0], noise[:, 0])
    expected = torch.distributions.Normal(0, 1).log_prob(noise).sum() - jacobian.logdet()
    assert float(log_q) == pytest.approx(float(expected), abs=1e-5)


def test_flow_map_and_warp_together_have_their_jacobian(model):
    proposal, generator = model
    noise, times = torch.randn(1, proposal.n_soft, generator=generator, dtype=torch.float64), time_grid(3).double()
    torsions, log_q, sign = proposal.torsions(noise, times)
    columns = (proposal.torsions(noise + 1e-8 * torch.eye(proposal.n_soft).double(), times)[0] - torsions) / 1e-8
    expected = torch.distributions.Normal(0, 1).log_prob(noise).sum() - columns.slogdet()[1]
    assert (float(log_q), float(sign)) == pytest.approx((float(expected), float(columns.slogdet()[0])), abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["methylcyclohexane", "butyne", "acetonitrile"])
def test_torchscript_gives_the_same_draws(name):
    proposal, generator = random_proposal(name, app.HBonds)
    scripted = torch.jit.script(proposal)
    for batch in (1, 50):
        noise = torch.randn(batch, proposal.n_soft + proposal.n_stiff, generator=generator)
        torch.testing.assert_close(scripted(noise), proposal(noise))


def test_the_mirror_image_has_no_weight():
    proposal, _ = random_proposal("butane")
    torsions, whitened = torch.ones(proposal.n_soft, 1), torch.zeros(proposal.n_stiff, 1)
    positions, log_measure = proposal.conformations(torsions, whitened)
    assert log_measure.isfinite().all()
    proposal.stiff.centre.copy_(proposal.measure(-positions.numpy())[1])
    assert proposal.conformations(-torsions, whitened)[1].isneginf().all()
