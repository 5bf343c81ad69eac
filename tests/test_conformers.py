import json
import math

import mdtraj
import numpy as np
import pytest
from exact import KT, assert_agrees, assert_same, degrees
from molecules import chain
from openmm import app, unit
from rotamers import EVEN, STAGGERED, built, pick, puckered_ring, rotamers, turn, weighted
from synthetic_ensembles import carbon_chain, ensemble_of, x_of

from openmmfalcon import Ensemble, FalconError, FalconSampler, UnreliableEstimateError
from openmmfalcon.molecule.geometry import unit_vectors

PENTANE = {(0, 1, 2, 3): STAGGERED, (1, 2, 3, 4): STAGGERED}


def assert_states(table, expected):
    """`expected` lists each state's population and copies, in any order."""
    found = sorted(table, key=lambda state: (state.copies, state.population.value))
    expected = sorted(expected, key=lambda state: state[::-1])
    assert [state.copies for state in found] == [copies for _, copies in expected], table
    for state, (population, _) in zip(found, expected, strict=True):
        assert_agrees(state.population, population, 0.015)


# The molecule, its torsions, and its states with mirror images merged and apart.
CASES = {
    "pentane": (
        "CCCCC",
        PENTANE,
        [(0.36, 1), (0.48, 4), (0.08, 2), (0.08, 2)],
        [(0.36, 1), (0.24, 2), (0.24, 2), (0.04, 1), (0.04, 1), (0.08, 2)],
    ),
    "unlike ends": (
        "ClCCCBr",
        PENTANE,
        [(0.36, 1), (0.24, 2), (0.24, 2), (0.08, 2), (0.08, 2)],
        [(0.36, 1), *[(0.12, 1)] * 4, *[(0.04, 1)] * 4],
    ),
    "a stereocentre has no mirror image": ("CCC(F)Cl", {(0, 1, 2, 3): EVEN}, *[[(1 / 3, 1)] * 3] * 2),
    "the methyls of isopropyl cannot change places": (
        "CCC(C)C",
        {(0, 1, 2, 10): {180: 0.1, 60: 0.45, -60: 0.45}},
        [(0.1, 1), (0.9, 2)],
        [(0.1, 1), (0.45, 1), (0.45, 1)],
    ),
    "phenyl flips": (
        "ClCCc1ccccc1",
        {(0, 1, 2, 3): STAGGERED, (1, 2, 3, 4): {90: 0.5, -90: 0.5}},
        [(0.6, 2), (0.4, 4)],
        [(0.6, 2), (0.2, 2), (0.2, 2)],
    ),
    "methyl and tert-butyl spin": (
        "CCCC(C)(C)C",
        {(0, 1, 2, 3): STAGGERED, (1, 2, 3, 4): EVEN, (2, 1, 0, 7): EVEN},
        [(0.6, 1), (0.4, 2)],
        [(0.6, 1), (0.2, 1), (0.2, 1)],
    ),
    "a hydroxyl counts": ("CCO", {(0, 1, 2, 8): STAGGERED}, [(0.6, 1), (0.4, 2)], [(0.6, 1), (0.2, 1), (0.2, 1)]),
    "a restraint breaks the mirror": (
        "CCCC",
        {(0, 1, 2, 3): {180: 0.3, 60: 0.65, -60: 0.05}},
        *[[(0.3, 1), (0.65, 1), (0.05, 1)]] * 2,
    ),
    "E and Z ends are not alike": (
        "ClC=CCC=CCl",
        {(0, 1, 2, 3): {0: 1}, (3, 4, 5, 6): {180: 1}}
        | {atoms: {0: 0.2, 120: 0.4, -120: 0.4} for atoms in [(1, 2, 3, 4), (2, 3, 4, 5)]},
        [(0.04, 1), (0.16, 2), (0.16, 2), (0.32, 2), (0.32, 2)],
        [(0.04, 1), *[(0.08, 1)] * 4, *[(0.16, 1)] * 4],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_states_have_their_exact_populations_and_copies(name):
    smiles, torsions, merged, apart = CASES[name]
    ensemble = rotamers(smiles, torsions)
    assert_states(ensemble.conformers(), merged)
    assert_states(ensemble.conformers(merge_mirror_images=False), apart)


def test_inverting_an_amino_group_only_relabels_its_hydrogens():
    # With the lone pair anti to the methyl group, the hydrogens are at ±60°.
    x = built("CCN")[2][None].astype(np.float32)
    offset = np.degrees(np.diff(mdtraj.compute_dihedrals(mdtraj.Trajectory(x, None), [(0, 1, 2, 8), (0, 1, 2, 9)])))
    anti = -60 * int(np.sign(math.sin(math.radians(offset.item()))))
    ensemble = rotamers("CCN", {(0, 1, 2, 8): {anti: 0.6, anti + 120: 0.2, anti + 240: 0.2}}, inverting=[8, 9])
    assert_states(ensemble.conformers(), [(0.6, 2), (0.4, 4)])


def test_a_torsion_reaches_across_a_triple_bond():
    molecule = built("ClCC#CCCl")
    x = np.tile(molecule[2], (2000, 1, 1))
    rng = np.random.default_rng(0)
    wells, log_weights = pick(rng, STAGGERED, 2000)
    turn(x, molecule[1], (0, 1, 4, 5), rng.normal(wells, 12))
    table = weighted(rng, x, log_weights, molecule[1]).conformers()
    assert list(table.atoms.values()) == [(0, 1, 4, 5)]
    assert_states(table, [(0.6, 1), (0.4, 2)])


def test_chairs_and_twist_boats():
    chairs = {(3, 0.057, phase): 0.45 for phase in (0, 180)}
    table = puckered_ring(6, chairs | {(2, 0.078, 30 + 60 * n): 0.1 / 6 for n in range(6)}).conformers()
    assert_states(table, [(0.9, 2), (0.1, 6)])
    assert [state.geometry["ring C0-C1-C2-C3-C4-C5"].split()[0] for state in table] == ["chair", "twist-boat"]
    assert [state.mirror_pair for state in table] == [False, True]


@pytest.mark.parametrize(
    ("size", "shapes", "expected"),
    [
        (4, {(2, 0.028, 0): 0.5, (2, 0.028, 180): 0.5}, [(1, 2)]),
        (5, {(2, 0.04, 0): 0.1, (2, 0.04, 180): 0.1, (2, 0.04, 90): 0.4, (2, 0.04, 270): 0.4}, [(0.2, 2), (0.8, 2)]),
        (5, {(2, 0.04, phase): 1 / 60 for phase in range(0, 360, 6)}, [(1, 1)]),
        (6, {(2, 0.0, 0): 1}, [(1, 1)]),
        (
            7,
            {(3, 0.065, 0): 0.35, (3, 0.065, 180): 0.35, (2, 0.11, 0): 0.15, (2, 0.11, 180): 0.15},
            [(0.7, 2), (0.3, 2)],
        ),
    ],
    ids=["butterfly", "envelope and twist", "free pseudorotation", "flat", "chair and boat"],
)
def test_rings_with_one_oxygen(size, shapes, expected):
    assert_states(puckered_ring(size, shapes, first=app.element.oxygen).conformers(), expected)


def test_a_chair_says_whether_its_substituent_is_axial():
    ring = puckered_ring(6, {(3, 0.057, 0): 0.8, (3, 0.057, 180): 0.2})
    # The methyl group stays above the ring, so it is axial where its carbon is up.
    x = ring.positions._value
    outwards = x[:, 0] - (x[:, 1] + x[:, 5]) / 2
    normal = unit_vectors(np.cross(x[:, 1] - x[:, 0], x[:, 5] - x[:, 0]))
    methyl = x[:, 0] + 0.153 * (0.58 * unit_vectors(outwards) + 0.81 * normal)
    topology, atoms = ring.topology, list(ring.topology.atoms())
    topology.addBond(atoms[0], topology.addAtom("CM", app.element.carbon, atoms[0].residue))
    ensemble = weighted(np.random.default_rng(0), np.hstack([x, methyl[:, None]]), ring.log_weights, topology)
    table = ensemble.conformers()
    assert_states(table, [(0.8, 1), (0.2, 1)])
    assert [state.geometry["ring C0-C1-C2-C3-C4-C5"] for state in table] == [
        "chair +-+-+-, CM ax",
        "chair -+-+-+, CM eq",
    ]


def test_noise_and_shallow_dips_make_no_wells():
    for seed in range(5):
        assert len(rotamers("CCC(F)Cl", {(0, 1, 2, 3): {0: 1}}, n=300, width=1000, seed=seed).conformers()) == 1
    # The dip between these is 0.6 kT deep.
    ensemble = rotamers("CCC(F)Cl", {(0, 1, 2, 3): {60: 0.5, 130: 0.5}}, n=20_000, width=20)
    assert_states(ensemble.conformers(barrier=0.2 * unit.kilocalorie_per_mole), [(0.5, 1), (0.5, 1)])
    (state,) = table = ensemble.conformers()
    assert table.atoms == {} and state.population.value == pytest.approx(1)


def test_the_table_agrees_with_masks_and_its_representatives():
    ensemble = rotamers("CCCCC", PENTANE).resample(8000)
    table = ensemble.conformers()
    assert_agrees(table[1].free_energy, KT * math.log(0.48 / 0.36), 0.15)
    assert (table[0].free_energy.value._value, table[0].free_energy.error._value) == (0, 0)
    representatives = np.degrees(mdtraj.compute_dihedrals(table.to_mdtraj(), list(table.atoms.values())))
    for number, state in enumerate(table):
        mask = table.labels == number
        assert mask[state.draw] and (ensemble.positions._value[state.draw] == state.positions._value).all()
        assert state.population.error == pytest.approx(ensemble.average(mask).error, rel=0.02)
        if number:
            difference = ensemble.free_energy_difference(table.labels == 0, mask)
            assert state.free_energy.error._value == pytest.approx(difference.error._value, rel=0.02)
        peak = np.array(list(state.geometry.values()))
        assert abs(peak % 120 - 60).max() < 5
        assert abs((representatives[number] - peak + 180) % 360 - 180).max() < 10


def test_rare_states_are_pooled_and_rows_are_plain():
    common = rotamers("CCC(F)Cl", {(0, 1, 2, 3): {180: 1, 60: 1}}, n=3000)
    rare = rotamers("CCC(F)Cl", {(0, 1, 2, 3): {-60: 1}}, n=8, width=3)
    x = np.concatenate([common.positions._value, rare.positions._value])
    x[0], log_weights = np.nan, np.where(np.arange(3008) == 0, -np.inf, 0.0)
    table = weighted(np.random.default_rng(0), x, log_weights, common.topology, noise=0).conformers()
    assert len(table) == 2 and np.flatnonzero(table.labels < 0).tolist() == [0, *range(3000, 3008)]
    assert table.pooled.value == pytest.approx(8 / 3007) and table.pooled.error > math.sqrt(8) / 3007
    rows = json.loads(json.dumps(table.rows(), allow_nan=False))
    assert [row["state"] for row in rows] == [0, 1, "pooled"] and all(row.keys() == rows[0].keys() for row in rows)
    assert sum(row["population"] for row in rows) == pytest.approx(1)
    assert str(table).splitlines()[1].split()[:4] == ["0", *str(table[0].population).split()]


def test_chosen_torsions_alone_define_the_states():
    ensemble = rotamers("CCCCC", PENTANE)
    assert_states(ensemble.conformers(torsions=[("C1", "C2")]), [(0.6, 1), (0.4, 2)])
    for options, message in [
        ({"torsions": [(0, 1)]}, "threefold rotor"),
        ({"torsions": [(0, 4)]}, "not bonded"),
        ({"barrier": -1}, "barrier"),
        ({"barrier": 1 * unit.nanometer}, "barrier"),
        ({"merge_mirror_images": "no"}, "True or False"),
    ]:
        with pytest.raises(FalconError, match=message):
            ensemble.conformers(**options)
    with pytest.raises(UnreliableEstimateError, match="most populated"):
        rotamers("ClCCCBr", dict.fromkeys(PENTANE, EVEN), n=60, width=3).conformers()


def test_missing_bonds_come_from_distances_unless_there_are_no_elements():
    ensemble = rotamers("CCCCC", PENTANE)
    topology = app.Topology()
    residue = topology.addResidue("LIG", topology.addChain())
    for atom in ensemble.topology.atoms():
        topology.addAtom(atom.name, atom.element, residue)
    unbonded = ensemble_of(x_of(ensemble), ensemble.log_weights, positions=ensemble.positions._value, topology=topology)
    assert unbonded.conformers().rows() == ensemble.conformers().rows()
    for atom in topology.atoms():
        atom.element = None
    with pytest.raises(FalconError, match="one molecule"):
        unbonded.conformers()


def test_beads_without_elements():
    topology = carbon_chain(5)
    for atom in topology.atoms():
        atom.element = None
    assert_states(rotamers((None, topology, chain(5)[2]), PENTANE).conformers(), CASES["pentane"][2])


def test_butane_from_a_bare_system_and_from_a_file(butane, butane_model, tmp_path):
    ensemble = FalconSampler(butane[0], butane[2], model=butane_model, seed=0).sample(20_000)
    anti, gauche = table = ensemble.conformers()
    assert (anti.copies, gauche.copies, gauche.mirror_pair) == (1, 2, True)
    assert_same(anti.population, ensemble.average(abs(degrees(ensemble, (0, 1, 2, 3))) > 120), 0.006)
    ensemble.save(tmp_path / "butane.safetensors")
    assert Ensemble.load(tmp_path / "butane.safetensors").conformers().rows() == table.rows()


def test_the_dipeptide_has_its_left_handed_basin(dipeptide_sampler):
    table = dipeptide_sampler.sample(30_000).conformers()
    (phi,) = (name for name in table.atoms if name.endswith("phi"))
    left = [state.population for state in table if 0 < state.geometry[phi] < 132]
    assert not any(state.mirror_pair for state in table) and left[0].error < 0.002
    # Langevin dynamics with Metropolis torsion jumps gives 0.0213 ± 0.0007.
    total = sum(population.value for population in left) + table.pooled.value
    assert total == pytest.approx(0.0213, abs=4 * math.hypot(left[0].error, 0.0007))
