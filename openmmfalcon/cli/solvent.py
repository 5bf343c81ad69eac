"""The surroundings of the molecule. No default is safe, so they are either in the System or named by the user."""

from collections.abc import Sequence
from pathlib import Path

import openmm
from openmm import app
from openmm.app.internal import customgbforces

from openmmfalcon.cli.files import Kind
from openmmfalcon.cli.settings import SOLVENTS
from openmmfalcon.errors import FalconError

MODELS = {"obc1": "OBC1", "obc2": "OBC2", "gbn": "GBn", "gbn2": "GBn2", "hct": "HCT"}
_WATERS = frozenset({"HOH", "WAT", "SOL", "H2O", "DOD", "TIP", "TIP3", "TIP4", "TIP5", "TP3", "T3P", "T4P", "SPC"})
_SOLVENT_FORCES = ("GBSAOBCForce", "CustomGBForce", "AmoebaGeneralizedKirkwoodForce")


def refuse_water(residues: Sequence[str], file: Path) -> None:
    """`residues` names each atom's residue. One water by itself is a molecule like any other."""
    count = sum(name.upper() in _WATERS for name in residues)
    if count and (count < len(residues) or count > 5):
        raise FalconError(
            f"{file} holds water ({count:,} of its {len(residues):,} atoms), and only one molecule can be sampled. "
            "Remove the waters and ions, and choose an implicit solvent, as with --solvent obc2."
        )


def solvate(system: openmm.System, topology: app.Topology | None, kind: Kind, source: str, choice: str | None) -> str:
    """Add the chosen solvent if need be, and describe the one that the System then has.

    An AMBER topology's System has been made with it already.
    """
    own = None if kind is Kind.PRMTOP else _own_solvent(system)
    if own and choice:
        raise FalconError(f"An implicit solvent ({own}) already comes with {source}. Leave out --solvent.")
    if own:
        return f"implicit, from the {'System' if kind is Kind.SYSTEM else 'force field'} ({own})"
    if kind is Kind.SYSTEM and choice is None:
        return "vacuum: the System has no implicit-solvent force"
    if choice is None:
        raise FalconError(
            f"No solvent comes with {source}. Choose one with --solvent: {', '.join(SOLVENTS[1:])}, which are implicit "
            "water, or vacuum."
        )
    if choice not in MODELS:
        return "vacuum"
    if kind is not Kind.PRMTOP:
        _add_solvent(system, topology, choice)
    radii = "the topology's" if kind is Kind.PRMTOP else "standard"
    return f"implicit water, {MODELS[choice]} with {radii} radii and the ACE surface term"


def _own_solvent(system: openmm.System) -> str | None:
    """The class of the System's implicit-solvent force, if it has one."""
    names = (type(force).__name__ for force in system.getForces())
    return next((name for name in names if name in _SOLVENT_FORCES), None)


def _add_solvent(system: openmm.System, topology: app.Topology | None, solvent: str) -> None:
    """Add the force that OpenMM's implicit/<solvent>.xml would: standard radii, and the ACE surface term."""
    nonbonded = [force for force in system.getForces() if isinstance(force, openmm.NonbondedForce)]
    if len(nonbonded) != 1 or nonbonded[0].getNumParticleParameterOffsets():
        raise FalconError("--solvent needs fixed charges in one NonbondedForce. Put the solvent in the System instead.")
    (charges,) = nonbonded
    bonded = {atom for bond in topology.bonds() for atom in bond} if topology else set()
    if topology is None or any(atom.element and atom not in bonded for atom in topology.atoms()):
        raise FalconError("--solvent takes its radii from elements and bonds. Give a PDB file with CONECT records.")
    cutoff = None
    if charges.getNonbondedMethod() == charges.CutoffNonPeriodic:
        cutoff = charges.getCutoffDistance()._value
        charges.setReactionFieldDielectric(1)
    force = getattr(customgbforces, f"GBSA{MODELS[solvent]}Force")(SA="ACE", cutoff=cutoff)
    for index, parameters in enumerate(force.getStandardParameters(topology)):
        force.addParticle([charges.getParticleParameters(index)[0]._value, *parameters])
    force.finalize()
    if cutoff:
        force.setNonbondedMethod(force.CutoffNonPeriodic)
        force.setCutoffDistance(cutoff)
    system.addForce(force)
