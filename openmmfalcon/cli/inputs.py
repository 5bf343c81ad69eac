"""From a molecule's files to its System: isolated, with no cutoff, and in the solvent that the user chose."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import openmm
from openmm import app, unit

from openmmfalcon.cli import solvent
from openmmfalcon.cli.files import STRUCTURES, SYSTEMS, Kind, kind_of
from openmmfalcon.cli.formats import (
    Copies,
    Structure,
    read_charmm_parameters,
    read_gromacs,
    read_structure,
    reading,
    residue_names,
)
from openmmfalcon.cli.settings import Settings
from openmmfalcon.errors import FalconError

_CONSTRAINTS = {None: None, "none": None, "hbonds": app.HBonds, "allbonds": app.AllBonds}


@dataclass(frozen=True)
class Input:
    """`source` and `solvent` describe the System in words. `files` are all that were read, included ones too."""

    system: openmm.System
    topology: app.Topology | None
    positions: Any
    source: str
    solvent: str
    notes: list[str]
    files: list[Path]


class _Sorted(NamedTuple):
    """The files by their role. `parameters` are paths, or the names of force fields that come with OpenMM."""

    structure: tuple[Path, Kind] | None
    system: tuple[Path, Kind] | None
    parameters: list[str]


def read_input(files: Sequence[Path], settings: Settings) -> Input:
    """The molecule in `files`. What OpenMM's readers warn of becomes a note."""
    roles = _sort(files, settings.forcefield)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        copies = Copies(Path(folder))
        structure = read_structure(*roles.structure, copies) if roles.structure else None
        if structure:
            solvent.refuse_water(structure.residues, structure.file)
        if roles.system is None:
            assert structure is not None
            source, kind = " + ".join(Path(name).name for name in roles.parameters), Kind.FORCE_FIELD
            system, topology = _from_force_field(structure, roles.parameters, settings), structure.topology
        else:
            file, kind = roles.system
            source = f"{file.name}, {kind.value}"
            system, topology = _from_file(file, kind, roles.parameters, settings, copies)
            if structure:
                _check_atom_count(structure, system, file)
                topology = topology or structure.topology
        surroundings = solvent.solvate(system, topology, kind, source, settings.solvent)
    notes = _notes(caught, structure, topology)
    if topology:
        topology.setPeriodicBoxVectors(None)
    read = [*files, *copies.originals, *(Path(name) for name in roles.parameters if Path(name).is_file())]
    positions = structure.positions if structure else None
    source += f", with the coordinates in {structure.file.name}" if structure else ""
    return Input(system, topology, positions, source, surroundings, notes, [*dict.fromkeys(read)])


def _notes(
    caught: list[warnings.WarningMessage], structure: Structure | None, topology: app.Topology | None
) -> list[str]:
    notes = [f"OpenMM warns: {each.message}" for each in caught if not issubclass(each.category, ResourceWarning)]
    if (structure and structure.has_box) or (topology and topology.getPeriodicBoxVectors() is not None):
        notes.append("The periodic box in the files is ignored: the molecule is sampled alone.")
    if structure and structure.frames > 1:
        notes.append(f"{structure.file.name} has {structure.frames} frames. The first says which isomer is meant.")
    return list(dict.fromkeys(notes))


def _sort(files: Sequence[Path], force_fields: Sequence[str]) -> _Sorted:
    kinds = {file: kind_of(file) for file in files}

    def only(group: tuple[Kind, ...], role: str) -> tuple[Path, Kind] | None:
        found = [(file, kind) for file, kind in kinds.items() if kind in group]
        if len(found) > 1:
            raise FalconError(f"{', '.join(file.name for file, _ in found)} each give {role}. Name only one of them.")
        return found[0] if found else None

    system, structure = only(SYSTEMS, "the System"), only(STRUCTURES, "coordinates")
    own = [str(file.resolve()) for file, kind in kinds.items() if kind not in STRUCTURES + SYSTEMS]
    parameters = list(dict.fromkeys([*force_fields, *own]))
    if system is None and not (structure and structure[1] in (Kind.PDB, Kind.PDBX)):
        raise FalconError(
            "No System can be made from these files. Give a PDB file with --forcefield, or a .prmtop, .top, .psf or "
            "System .xml file with its coordinates."
        )
    if system and system[1] is not Kind.PSF and parameters:
        raise FalconError(
            f"{system[0]} has its own parameters, so {Path(parameters[0]).name} would be ignored. Drop it."
        )
    return _Sorted(structure, system, parameters)


def _from_force_field(structure: Structure, names: list[str], settings: Settings) -> openmm.System:
    if not names:
        raise FalconError(f"{structure.file} needs a force field, as in --forcefield amber14-all.xml --solvent obc2.")
    with reading(" ".join(names), Kind.FORCE_FIELD):
        force_field = app.ForceField(*names)
    try:
        return force_field.createSystem(structure.topology, constraints=_CONSTRAINTS[settings.constraints])
    except Exception as error:
        _refuse_if_no_hydrogens(structure)
        raise FalconError(f"The force field does not fit {structure.file}: {error}") from error


def _from_file(
    file: Path, kind: Kind, parameters: list[str], settings: Settings, copies: Copies
) -> tuple[openmm.System, app.Topology | None]:
    constraints = _CONSTRAINTS[settings.constraints]
    with reading(file, kind):
        if kind is Kind.SYSTEM:
            if settings.constraints:
                raise FalconError(f"The System in {file} has its own constraints. Leave out --constraints.")
            return openmm.XmlSerializer.deserialize(copies.text(file)), None
        if kind is Kind.PSF:
            psf = app.CharmmPsfFile(copies.of(file))
            solvent.refuse_water([atom.residue.resname for atom in psf.atom_list], file)
            if not parameters:
                raise FalconError(f"{file} needs its parameter files too: the .rtf and .prm, .par or .str files.")
            parameter_set = read_charmm_parameters([*map(Path, parameters)], copies)
            return psf.createSystem(parameter_set, constraints=constraints, flexibleConstraints=False), psf.topology
        if kind is Kind.PRMTOP:
            return _from_amber(file, settings, copies)
        top = read_gromacs(file, settings.gromacs_include, copies)
        solvent.refuse_water(residue_names(top.topology), file)
        system = top.createSystem(constraints=constraints)
        _correct_elements(top.topology, system)
        return system, top.topology


def _from_amber(file: Path, settings: Settings, copies: Copies) -> tuple[openmm.System, app.Topology]:
    """Unlike the other formats, this one carries its own radii for an implicit solvent."""
    prmtop = app.AmberPrmtopFile(copies.of(file))
    solvent.refuse_water(residue_names(prmtop.topology), file)
    model = getattr(app, solvent.MODELS[settings.solvent]) if settings.solvent in solvent.MODELS else None
    try:
        system = prmtop.createSystem(constraints=_CONSTRAINTS[settings.constraints], implicitSolvent=model)
    except ValueError as error:
        if "Radii" not in str(error):
            raise
        raise FalconError(
            f"The radii in {file} do not suit {model}. Make it again with tleap's `set default PBRadii`, to mbondi3 "
            "for GBn2 or bondi for GBn, or choose another solvent."
        ) from error
    return system, prmtop.topology


def _correct_elements(topology: app.Topology, system: openmm.System) -> None:
    """Without atomic numbers, OpenMM's GROMACS reader goes by names, and takes BR1 for boron and NAB for sodium."""
    for atom in topology.atoms():
        mass = system.getParticleMass(atom.index)
        nearest = app.Element.getByMass(mass)
        # Hydrogens' mass, moved or united, shifts an atom by less than this or leaves it at no element's mass.
        is_far = atom.element is None or abs(atom.element.mass - mass) > 6.5 * unit.dalton
        if is_far and mass > 10 * unit.dalton and abs(nearest.mass - mass) < 0.1 * unit.dalton:
            atom.element = nearest


def _check_atom_count(structure: Structure, system: openmm.System, file: Path) -> None:
    atoms, particles = len(structure.positions), system.getNumParticles()
    if atoms < particles:
        _refuse_if_no_hydrogens(structure)
    if atoms != particles:
        raise FalconError(
            f"{structure.file} has {atoms} atoms, but {file} has {particles}. Give the coordinates that belong to it."
        )


def _refuse_if_no_hydrogens(structure: Structure) -> None:
    """Only for a structure that has failed to fit, since some molecules have none."""
    hydrogens = (app.element.hydrogen, app.element.deuterium)
    if structure.topology and not any(atom.element in hydrogens for atom in structure.topology.atoms()):
        raise FalconError(
            f"{structure.file} has no hydrogens. Add them in the protonation state that you mean, with PDBFixer or "
            "OpenMM's Modeller.addHydrogens."
        )
