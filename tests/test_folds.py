"""Tight folds, which torsion jumps cannot enter and a model trained elsewhere fits very badly."""

import math

import openmm
import pytest
import torch
from exact import KT, assert_agrees, bond_integral
from molecules import chain
from scipy.integrate import quad
from scipy.special import gammaln, ive, logsumexp

from openmmfalcon import FalconSampler
from openmmfalcon.inference.dynamics import langevin
from openmmfalcon.training.harmonic_start import start_harmonic

BEADS, DEPTH, FOLDED_ANGLE = 7, 72.0, 2.6


def folding_chain():
    """Free torsions, and a well of −DEPTH · kT that needs every torsion trans and every angle opened by 4.4 σ."""
    system, _, _ = chain(BEADS, barrier=0)
    torsions = [f"3 * (1 + cos(dihedral(p{i}, p{i + 1}, p{i + 2}, p{i + 3})))" for i in range(1, BEADS - 2)]
    angles = [f"3 * (angle(p{i}, p{i + 1}, p{i + 2}) - {FOLDED_ANGLE})^2" for i in range(1, BEADS - 1)]
    well = openmm.CustomCompoundBondForce(BEADS, f"-{DEPTH * KT} * exp(-({' + '.join(torsions + angles)}))")
    well.addBond(range(BEADS))
    system.addForce(well)
    return system


def folding_free_energy():
    """The exponential of the well is a power series, and each of its terms is a product of single integrals."""

    def log_term(k):
        def density(a):
            return math.sin(a) * math.exp(-100 * (a - 1.9) ** 2 / 2 / KT - 3 * k * (a - FOLDED_ANGLE) ** 2)

        angle = quad(density, 0, math.pi, points=[1.9, 2.4, FOLDED_ANGLE], epsabs=0)[0]
        return (
            k * math.log(DEPTH)
            - gammaln(k + 1)
            + (BEADS - 2) * math.log(angle)
            + (BEADS - 3) * math.log(math.tau * ive(0, 3 * k))
        )

    terms = [log_term(k) for k in range(300)]
    return -KT * (math.log(8 * math.pi**2 * bond_integral() ** (BEADS - 1)) + logsumexp(terms))


@pytest.mark.parametrize("shown_by", ["start structure", "trajectory"])
def test_a_fold_that_no_search_finds_is_learned_once_it_is_shown(shown_by):
    """The fold holds 99%, behind a barrier of some 30 kT."""
    open_chain, folded = chain(BEADS)[2], chain(BEADS, angle=FOLDED_ANGLE)[2]
    if shown_by == "trajectory":
        sampler = FalconSampler(folding_chain(), open_chain, seed=0).train(folded[None])
    else:
        sampler = FalconSampler(folding_chain(), folded, seed=0)
    assert_agrees(sampler.sample(30_000).free_energy(), folding_free_energy(), 0.1)


@pytest.mark.parametrize("stiffness", [5e4, 2e7])
def test_the_searches_dynamics_is_thermal_however_stiff_the_bonds(stiffness):
    system, _, positions = chain(2, stiffness=stiffness)
    sampler = FalconSampler(system, positions, seed=0)
    target = sampler._target()
    start_harmonic(target, sampler._model.design.zmatrix, positions)
    start = torch.tensor(positions, dtype=torch.float32).repeat(2000, 1, 1)
    energies = langevin(target, start, {}, [KT] * 2000, torch.Generator().manual_seed(0)).energies[-1]
    assert float(energies.mean()) == pytest.approx(0.5, abs=4 * math.sqrt(0.5 / len(start)))
