"""Properties of the internal coordinates, over random molecular graphs."""

import math

import numpy as np
import pytest
import torch
from molecules import generic, random_graph, shuffled
from openmm import app
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from openmmfalcon import FalconError
from openmmfalcon.model.constraint_measure import ConstraintMeasure
from openmmfalcon.model.placement import Placement
from openmmfalcon.molecule.coordinates import Kind
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.molecule.zmatrix import build_zmatrix

CUBANE = "C12C3C4C1C5C2C3C45"
NAMED = ["hydrogen_sulfide", "acetonitrile", "CC#CC#CC", "C1CC1", "CCC1CC1", "norbornane", "C1C2CC3CC1CC(C2)C3", CUBANE]


def coordinates_of(graph, constraints=None, seed=0):
    system, _, positions = generic(graph, constraints)
    order = list(np.random.default_rng(seed).permutation(len(positions)))
    molecule = perceive(Snapshot(*shuffled(system, positions, order)))
    zmatrix = build_zmatrix(molecule)
    return molecule, zmatrix, Placement(zmatrix, molecule.n_particles, molecule.constraints).double()


def measured(placement, positions):
    return placement.measure(torch.from_numpy(positions)[:, :, None])


@pytest.mark.parametrize("case", [*NAMED, *range(25)])
def test_round_trip_and_volume_element(case):
    molecule, _, placement = coordinates_of(random_graph(case) if isinstance(case, int) else case)
    rng = np.random.default_rng(1)
    shaken = molecule.positions + rng.normal(0, 0.004, molecule.positions.shape)
    coordinates = measured(placement, Rotation.random(random_state=1).apply(shaken) + 3)
    assert len(coordinates) == shaken.size - 6
    positions, log_volume = placement(coordinates)
    np.testing.assert_allclose(pdist(positions[:, :, 0]), pdist(shaken), atol=1e-6)
    # Equal distances would also fit the mirror image.
    torch.testing.assert_close(placement.measure(positions), coordinates, atol=1e-6, rtol=0)

    def moved(variables):
        x = placement(variables[6:, None])[0][:, :, 0]
        return (x + variables[:3] + torch.linalg.cross(variables[3:6].expand_as(x), x)).flatten()

    variables = torch.cat([coordinates.new_zeros(6), coordinates[:, 0]])
    jacobian = torch.autograd.functional.jacobian(moved, variables, vectorize=True)
    assert float(log_volume) == pytest.approx(float(jacobian.slogdet()[1]) + math.log(8 * math.pi**2), abs=1e-5)


@pytest.mark.parametrize("constraints", [app.HBonds, app.AllBonds])
@pytest.mark.parametrize("seed", range(4))
def test_constraints_hold_and_have_their_measure(constraints, seed):
    molecule, _, placement = coordinates_of(random_graph(seed), constraints)
    coordinates = measured(placement, molecule.positions)
    coordinates += 0.003 * torch.randn(coordinates.shape, generator=torch.Generator().manual_seed(seed))
    positions = placement(coordinates)[0]
    first, second = torch.tensor(list(molecule.constraints)).T

    def lengths(x):
        return (x[first] - x[second]).norm(dim=1)

    np.testing.assert_allclose(lengths(positions[:, :, 0]), list(molecule.constraints.values()), rtol=1e-6)
    gradients = torch.autograd.functional.jacobian(lengths, positions[:, :, 0])
    g = torch.einsum("kia,lia,i->kl", gradients, gradients, torch.from_numpy(1 / molecule.masses))
    measure = ConstraintMeasure(list(molecule.constraints), molecule.masses).double()
    assert float(measure(positions)) == pytest.approx(float(g.logdet() - g.diag().log().sum()) / 2, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "turning", "inverting"),
    [
        ("hydrogen_sulfide", 0, 0),
        ("acetonitrile", 0, 0),
        ("benzene", 0, 0),
        ("dichloroethene", 0, 0),
        ("toluene", 1, 0),
        ("butane", 3, 0),
        ("CC#CC", 1, 0),
        ("acetic_acid", 2, 0),
        ("ethylmethylamine", 3, 1),
        ("methylcyclohexane", 4, 0),
    ],
)
def test_soft_coordinates(name, turning, inverting):
    _, zmatrix, _ = coordinates_of(name)
    offsets = sum(zmatrix.rows[each.row].kind is Kind.OFFSET for each in zmatrix.soft)
    assert (len(zmatrix.soft) - offsets, offsets) == (turning, inverting)


def test_points_outside_the_domain_have_no_volume():
    molecule, zmatrix, placement = coordinates_of("cyclohexane")
    coordinates = measured(placement, molecule.positions).repeat(1, 4)
    free = zmatrix.soft + zmatrix.stiff
    lengths = [index for index, each in enumerate(free) if zmatrix.bond(each)]
    angle = next(index for index, each in enumerate(free) if each.column == 1 and not zmatrix.bond(each))
    coordinates[lengths[-1], 1] *= -1
    coordinates[angle, 2] += 2 * math.pi
    coordinates[: len(zmatrix.soft), 3] = math.pi  # a straight chain cannot close
    positions, log_volume = placement(coordinates)
    assert log_volume.isneginf().tolist() == [False, True, True, True]
    assert positions.isfinite().all()


def test_a_constrained_cage_is_refused():
    with pytest.raises(FalconError, match="closes a cage"):
        coordinates_of(CUBANE, app.AllBonds)
