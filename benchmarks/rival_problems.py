"""The questions that every method is asked: the free energy of some torsion states, each against all the rest."""

from collections.abc import Callable
from functools import partial

import mdtraj
import numpy as np
from alanines import PAPER, Peptide
from molecules import generic, peptide
from openmm import app
from reference import rotation_matrix
from reference_chain import LEFT_HANDED
from reference_molecule import Molecule, State, dihedrals
from rival_problem import Problem

from openmmfalcon.molecule.potential import minimise


def _backbone(topology: app.Topology, torsion: str) -> np.ndarray:
    return getattr(mdtraj.geometry.dihedral, f"indices_{torsion}")(mdtraj.Topology.from_openmm(topology))


def _extended(problem: Problem) -> Problem:
    """From the usual start, an extended chain, so that no dynamics begins in a rare basin."""
    positions = problem.positions.copy()
    rotors = Molecule([atom.element.symbol for atom in problem.topology.atoms()], positions).rotors
    for torsion, degrees in (("phi", -80), ("psi", 150)):
        for quad in _backbone(problem.topology, torsion):
            for rotor in (rotor for rotor in rotors if {rotor.anchor, rotor.pivot} == {*quad[1:3]}):
                pivot, turn = positions[rotor.pivot].copy(), degrees - dihedrals(positions, quad[None])[0]
                rotation = rotation_matrix(pivot - positions[rotor.anchor], np.radians(turn))
                positions[rotor.moved] = (positions[rotor.moved] - pivot) @ rotation + pivot
    return problem._replace(positions=minimise(problem.system, {}, positions))


def _left_handed(topology: app.Topology) -> list[State]:
    return [State("φ > 0", tuple(quad), LEFT_HANDED) for quad in _backbone(topology, "phi").tolist()]


def _state(topology: app.Topology, name: str, atoms: str, degrees: tuple[int, int]) -> list[State]:
    index = {f"{atom.residue.name}:{atom.name}": atom.index for atom in topology.atoms()}
    return [State(name, tuple(index[atom] for atom in atoms.split()), degrees)]


def _alanines(name: str) -> Problem:
    chain = Peptide.named(name)
    goals = {"ace_ala_nme": (0.05, 0.02), "ala3": (0.05,)}.get(name, (0.15,))
    return _extended(Problem(*chain, _left_handed(chain.topology), goals))


def _asparagine() -> Problem:
    system, topology, positions = peptide("ACE ASN NME", ("amber14-all.xml", "implicit/gbn2.xml"), app.HBonds)
    return _extended(Problem(system, topology, positions, 300.0, _left_handed(topology)))


def _phenylalanine() -> Problem:
    system, topology, positions = peptide("ACE PHE NME", constraints=app.HBonds)
    states = _state(topology, "χ₁ trans", "PHE:N PHE:CA PHE:CB PHE:CG", (120, 240))
    return _extended(Problem(system, topology, positions, 300.0, states))


def _glycylproline() -> Problem:
    system, topology, positions = peptide("ACE GLY PRO NME", constraints=app.HBonds)
    # Unlike ω, this improper cannot be turned by making the nitrogen pyramidal.
    states = _state(topology, "cis", "GLY:CA GLY:O PRO:CD PRO:CA", (-90, 90))
    return _extended(Problem(system, topology, positions, 300.0, states, bias_factor=20.0))


def _dimethoxyethane() -> Problem:
    return Problem(*generic("COCCOC", app.HBonds), 300.0, [State("O–C–C–O trans", (1, 2, 3, 4), (120, 240))])


PROBLEMS: dict[str, Callable[[], Problem]] = {name: partial(_alanines, name) for name in PAPER} | {
    "ace_asn_nme": _asparagine,
    "ace_phe_nme": _phenylalanine,
    "ace_gly_pro_nme": _glycylproline,
    "dimethoxyethane": _dimethoxyethane,
}
