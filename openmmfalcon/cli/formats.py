"""OpenMM's file readers, made to take files as people save them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from openmm import app

from openmmfalcon.cli.files import Kind
from openmmfalcon.errors import FalconError


class Structure(NamedTuple):
    """The first frame of a coordinate file. `residues` names each atom's residue, where the format does."""

    file: Path
    positions: Any
    topology: app.Topology | None
    residues: list[str]
    has_box: bool
    frames: int = 1


class Copies:
    """Plain copies of input files in `folder`, since OpenMM's readers take only names and trip on a byte-order mark."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.originals: list[Path] = []

    def text(self, file: Path) -> str:
        self.originals.append(file)
        return file.read_text(encoding="utf-8-sig", errors="replace")

    def of(self, file: Path, edit: Callable[[str], str] = str) -> str:
        """The copy's name. It is in lower case, from which CHARMM's reader tells a file's kind."""
        text = edit(self.text(file)).rstrip("\n") + "\n"
        copy = self._folder / f"{len(self.originals)}-{file.name.lower()}"
        copy.write_text(text, encoding="utf-8")
        return str(copy)


@contextmanager
def reading(file: Path | str, kind: Kind) -> Iterator[None]:
    """Blame `file` for an error. OpenMM's readers raise every type of exception."""
    try:
        yield
    except FalconError:
        raise
    except Exception as error:
        is_cryptic = isinstance(error, LookupError | AttributeError)
        reason = f"a part is missing or malformed ({error!r})" if is_cryptic else str(error)
        raise FalconError(f"Cannot read {file} as {kind.value}: {reason}") from error


def read_structure(file: Path, kind: Kind, copies: Copies) -> Structure:
    with reading(file, kind):
        if kind is Kind.GRO:
            gro = app.GromacsGroFile(copies.of(file))
            return Structure(file, gro.positions, None, gro.residueNames, True, gro.getNumFrames())
        if kind is Kind.CHARMM_COORDINATES:
            # The reader never returns from a file that is all title.
            if not re.search(r"^\s*\d", copies.text(file), re.MULTILINE):
                raise ValueError("it has no atoms")
            crd = app.CharmmCrdFile(copies.of(file))
            return Structure(file, crd.positions, None, crd.resname, False)
        if kind is Kind.AMBER_COORDINATES:
            is_netcdf = copies.text(file).startswith(("CDF\x01", "CDF\x02"))
            inpcrd = app.AmberInpcrdFile(str(file) if is_netcdf else copies.of(file))
            return Structure(file, inpcrd.positions, None, [], inpcrd.boxVectors is not None)
        pdb = (app.PDBFile if kind is Kind.PDB else app.PDBxFile)(copies.of(file))
        has_box = pdb.topology.getPeriodicBoxVectors() is not None
        return Structure(file, pdb.positions, pdb.topology, residue_names(pdb.topology), has_box, pdb.getNumFrames())


def read_gromacs(file: Path, include: str | None, copies: Copies) -> app.GromacsTopFile:
    """A topology, whose included files are copied too."""

    class Reader(app.GromacsTopFile):
        _includeDirs: tuple[str, ...]

        def _processFile(self, name: str) -> None:
            outer = self._includeDirs
            self._includeDirs = (*outer[:2], str(Path(name).parent))
            super()._processFile(copies.of(Path(name)))
            self._includeDirs = outer

    with reading(file, Kind.TOP):
        try:
            return Reader(str(file), includeDir=include)
        except ValueError as error:
            if "#include" not in str(error):
                raise
            raise FalconError(f"{error}, for {file}. Name the folder that holds it with --gromacs-include.") from error


def read_charmm_parameters(files: list[Path], copies: Copies) -> app.CharmmParameterSet:
    names = []
    for file in files:
        with reading(file, Kind.CHARMM_PARAMETERS):
            if file.suffix.lower() == ".inp" and not re.search("top|par", file.name.lower()):
                raise ValueError("its name must say what it holds. End it in .rtf, .prm or .str.")
            names.append(copies.of(file, _plain_charmm))
    with reading(" ".join(map(str, files)), Kind.CHARMM_PARAMETERS):
        return app.CharmmParameterSet(*names)


def _plain_charmm(text: str) -> str:
    """Each command on one line, without comments and titles.

    OpenMM passes over the options that set the 1-4 energies unless they stand in full on the NONBONDED line.
    """
    text = re.sub(r"!.*|^[ \t]*\*.*", "", text, flags=re.MULTILINE)
    text = re.sub(r"(?<!-)-\s*\n", " ", text)
    for option in ("E14FAC", "NBXMOD"):
        text = re.sub(rf"\b{option[:4]}[A-Z]*\s*=?\s*", f"{option} ", text, flags=re.IGNORECASE)
    for line in map(str.strip, text.splitlines()):
        if re.search("E14FAC|NBXMOD", line) and not line.upper().startswith(("NONB", "NBON")):
            raise ValueError(
                f"the options in {line!r} would be ignored. They belong on the NONBONDED line, which goes on only "
                "after a '-' with nothing but a '!' comment behind it."
            )
    return text


def residue_names(topology: app.Topology) -> list[str]:
    return [atom.residue.name for atom in topology.atoms()]
