import numpy as np
import pytest
import torch
from molecules import generic, peptide, random_graph

from openmmfalcon.energy.scorer import Scorer
from openmmfalcon.molecule.automorphisms import find_symmetries
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot


def molecule_of(system, _, positions):
    return perceive(Snapshot(system, positions))


@pytest.mark.parametrize(
    ("name", "rotations", "mirrors"),
    [("S", 2, 2), ("benzene", 12, 12), ("ClC=CCl", 2, 2), ("C=CCl", 1, 1), ("toluene", 6, 6), ("FC(Cl)Br", 1, 0)],
)
def test_the_number_of_symmetries(name, rotations, mirrors):
    orders, hands = find_symmetries(molecule_of(*generic(name)))
    assert [len(np.unique(orders[hands == hand], axis=0)) for hand in (1, -1)] == [rotations, mirrors]


def test_a_natural_peptide_has_no_mirror_image():
    assert (find_symmetries(molecule_of(*peptide("ACE VAL NME"))).hands == 1).all()


@pytest.mark.parametrize("seed", range(8))
def test_copies_keep_the_isomer_its_bonds_and_its_energy(seed):
    system, _, positions = generic(random_graph(seed))
    molecule = molecule_of(system, None, positions)
    orders, hands = find_symmetries(molecule)
    assert molecule.held.contains(hands[:, None, None] * positions[orders]).all()
    for order in orders:
        assert {tuple(sorted(order[list(bond)])) for bond in molecule.bonds} == set(molecule.bonds)
    energies = Scorer(system).energies(torch.from_numpy(hands[:, None, None] * positions[orders]))
    # An improper term names its atoms in one order, so a relabelling may change it a little.
    assert (energies - energies[0]).abs().max() < 1
