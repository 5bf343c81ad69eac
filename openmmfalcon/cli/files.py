"""Which input file is which, and which files make up a molecule."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import Enum
from pathlib import Path

from openmmfalcon.errors import FalconError


class Kind(Enum):
    """The value names the format in messages."""

    PDB = "a PDB file"
    PDBX = "a PDBx/mmCIF file"
    GRO = "GROMACS coordinates"
    AMBER_COORDINATES = "AMBER coordinates"
    CHARMM_COORDINATES = "CHARMM coordinates"
    PRMTOP = "an AMBER topology"
    TOP = "a GROMACS topology"
    PSF = "a CHARMM PSF file"
    SYSTEM = "an OpenMM System"
    FORCE_FIELD = "an OpenMM force field"
    CHARMM_PARAMETERS = "CHARMM parameters"


STRUCTURES = (Kind.PDB, Kind.PDBX, Kind.GRO, Kind.AMBER_COORDINATES, Kind.CHARMM_COORDINATES)
SYSTEMS = (Kind.PRMTOP, Kind.TOP, Kind.PSF, Kind.SYSTEM)

_SUFFIXES = {
    suffix: kind
    for kind, suffixes in {
        Kind.PDB: ".pdb .ent",
        Kind.PDBX: ".cif .mmcif .pdbx",
        Kind.GRO: ".gro",
        Kind.AMBER_COORDINATES: ".inpcrd .crd .rst7 .rst .restrt .ncrst",
        Kind.CHARMM_COORDINATES: ".cor",
        Kind.PRMTOP: ".prmtop .parm7",
        Kind.TOP: ".top",
        Kind.PSF: ".psf",
        Kind.SYSTEM: ".xml",
        Kind.CHARMM_PARAMETERS: ".rtf .prm .par .str .inp",
    }.items()
    for suffix in suffixes.split()
}
_UNPARAMETRISED = (".sdf", ".mol", ".mol2", ".smi", ".xyz")
_HOW_TO_PARAMETRISE = "Parametrise it first, and save a System XML with a PDB: docs/command-line.md has a script."


def kind_of(file: Path) -> Kind:
    """By the suffix, and by the first lines where programs share a suffix."""
    suffix = file.suffix.lower()
    if suffix in _UNPARAMETRISED:
        raise FalconError(f"{file} has no force-field parameters. {_HOW_TO_PARAMETRISE}")
    if suffix not in _SUFFIXES:
        raise FalconError(f"Cannot tell the format of {file}. Its name must end in one of {' '.join(_SUFFIXES)}.")
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        head = stream.read(1 << 16).lstrip()
    if not head:
        raise FalconError(f"{file} is empty.")
    if head.startswith(("%VERSION", "%FLAG")):
        return Kind.PRMTOP
    if suffix == ".crd" and head.startswith("*"):
        return Kind.CHARMM_COORDINATES
    if suffix == ".top" and re.search(r"^MASS\s", head, re.MULTILINE):
        return Kind.CHARMM_PARAMETERS
    if suffix == ".xml" and not re.search(r"<System\s", head):
        if "<ForceField" not in head:
            raise FalconError(f"{file} is neither a serialized OpenMM System nor an OpenMM force field.")
        return Kind.FORCE_FIELD
    return _SUFFIXES[suffix]


def expand(paths: Iterable[Path]) -> list[Path]:
    """The files named, with each folder replaced by the input files in it."""
    files = []
    for path in paths:
        if not path.exists():
            raise FalconError(f"There is no file {path}.")
        files += [file for file in _entries(path) if _is_input(file)] if path.is_dir() else [path]
    return list(dict.fromkeys(files))


def find_molecules(folder: Path, ignored: Collection[Path]) -> dict[str, list[Path]]:
    """Each molecule's files, by its name. A molecule is a subfolder, or the files that differ only in their suffix."""
    if not folder.is_dir():
        raise FalconError(f"There is no folder {folder}.")
    groups: dict[str, list[Path]] = defaultdict(list)
    for entry in _entries(folder):
        if entry.resolve() in ignored:
            continue
        if entry.is_dir():
            groups[entry.name] += expand([entry])
        elif _is_input(entry):
            groups[entry.stem].append(entry)
    molecules = {
        name: files
        for name, files in groups.items()
        if any(_SUFFIXES[file.suffix.lower()] is not Kind.CHARMM_PARAMETERS for file in files)
    }
    if not molecules:
        has_ligands = any(entry.suffix.lower() in _UNPARAMETRISED for entry in _entries(folder))
        advice = _HOW_TO_PARAMETRISE if has_ligands else "Give each a subfolder, or files of one name: a.xml and a.pdb."
        raise FalconError(f"{folder} holds no molecules that can be read. {advice}")
    return molecules


def digest(file: Path) -> str | None:
    """The SHA-256 of a file, or None if it cannot be read."""
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None


def _entries(folder: Path) -> list[Path]:
    # Hidden files include macOS's "._a.pdb", and those with "#" are GROMACS's backups.
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "#", "__MACOSX")))


def _is_input(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES and not file.is_dir()
