"""The command's arguments. Nothing slow is imported here, so help and mistakes are answered at once."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

from openmmfalcon.cli.outcome import EXIT_CODES, Status
from openmmfalcon.cli.settings import CONSTRAINTS, SOLVENTS, TRAJECTORY_FORMATS, Settings
from openmmfalcon.version import __version__

_EPILOGUE = """examples:
  openmmfalcon sample peptide.pdb --forcefield amber14-all.xml --solvent obc2
  openmmfalcon sample ligand.prmtop ligand.inpcrd --solvent obc2 -n 1e6 -o ligand
  openmmfalcon sample topol.top conf.gro --solvent vacuum --json
  openmmfalcon sample mol.psf mol.crd top.rtf par.prm --solvent gbn2
  openmmfalcon inspect system.xml start.pdb
  openmmfalcon folder ligands --time-limit 10m --workers 8

exit codes:
  0 done                       3 an estimate was refused as unreliable
  1 a write or the program     4 the time limit passed
    failed                     5 some molecules of a folder failed
  2 bad arguments or input     130 stopped by Ctrl-C or SIGTERM"""
_SECONDS = {"s": 1, "m": 60, "h": 3600}
# The operating system's timer overflows not far above this.
_LARGEST_NUMBER = 1e9
_FOLDER_TIME_LIMIT = 3600.0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("the following arguments are required"):
            message += ", before any --forcefield, which takes every name after it"
        self.exit(EXIT_CODES[Status.BAD_INPUT], f"openmmfalcon: bad input: {message}. See {self.prog} --help.\n")


def make_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="openmmfalcon",
        description="Equilibrium ensembles and free energies of one molecule, or a folder of them, without MD.",
        epilog=_EPILOGUE,
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, purpose: str, usage: str) -> argparse.ArgumentParser:
        made = commands.add_parser(
            name, help=purpose, description=purpose, epilog=_EPILOGUE, formatter_class=layout, allow_abbrev=False
        )
        made.usage = f"%(prog)s {usage} [options]"
        if name != "folder":
            made.add_argument(
                "files",
                nargs="+",
                type=Path,
                metavar="FILE",
                help="a PDB or PDBx file; or a .prmtop, .top, .psf or System .xml file with its coordinates and "
                "parameter files; or a folder of those",
            )
        made.add_argument("--json", action="store_true", help="print the summary as JSON")
        made.add_argument("-q", "--quiet", action="store_true", help="show no progress")
        _add_molecule_options(made)
        return made

    sample = command("sample", "Sample a molecule, and write its ensemble, frames, plots and summary.", "FILE...")
    training, results, resources = _add_run_options(sample, None)
    training.add_argument("--model", type=_file, metavar="FILE", help="start from the model of an earlier run")
    training.add_argument(
        "--train-on", type=_file, nargs="+", metavar="FILE", help="trajectories that show training where to look"
    )
    results.add_argument("--overwrite", action="store_true", help="replace earlier results, once the new ones are made")
    resources.add_argument("--threads", type=_whole(1), metavar="N", help="default: one for each core")

    command("inspect", "Read a molecule, and show what would be sampled. Nothing is trained or written.", "FILE...")

    folder = command(
        "folder", "Sample each molecule in a folder, and write one table. Run it again to resume.", "FOLDER"
    )
    folder.add_argument(
        "folder", type=Path, metavar="FOLDER", help="holds a subfolder for each molecule, or its files under one name"
    )
    *_, resources = _add_run_options(folder, _FOLDER_TIME_LIMIT)
    resources.add_argument(
        "--workers", type=_whole(1), metavar="N", help="molecules at a time (default: fill the cores)"
    )
    resources.add_argument("--threads", type=_whole(1), default=1, metavar="N", help="for each molecule (default: 1)")
    return parser


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    return Settings(**{name: value for name, value in given.items() if value is not None})


def _add_molecule_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the molecule").add_argument
    add(
        "-f",
        "--forcefield",
        type=_force_field,
        nargs="+",
        action="extend",
        metavar="NAME",
        help="OpenMM force fields for a PDB file, or CHARMM parameter files for a PSF",
    )
    add("--solvent", type=str.lower, choices=SOLVENTS, help="needed unless the force field or a System XML settles it")
    add("--constraints", type=str.lower, choices=CONSTRAINTS, help="bonds of fixed length (default: none)")
    add("-T", "--temperature", type=_quantity("kelvin", {"k": 1}), metavar="K", help=_default("temperature"))
    atoms = "two or four atoms, by zero-based index or name: 4,6 or ALA2:N,ALA2:CA"
    add("--hold", type=_torsion, action="append", metavar="ATOMS", help=f"keep a torsion as it is; {atoms}")
    add("--free", type=_torsion, action="append", metavar="ATOMS", help="sample a torsion that is held by default")
    add("--gromacs-include", type=_file, metavar="FOLDER", help="where to look for a topology's #include files")


def _add_run_options(parser: argparse.ArgumentParser, time_limit: float | None) -> list[argparse._ArgumentGroup]:
    """Returns the groups for training, results and resources."""
    sampling, *groups = map(parser.add_argument_group, ("sampling", "training", "results", "resources"))
    duration = _quantity("seconds, or a time such as 10m or 2h", _SECONDS)
    add = sampling.add_argument
    add("-n", "--draws", type=_whole(1), metavar="N", help=f"weighted conformations ({_default('draws')})")
    add("--seed", type=_whole(0), help="repeats training and draws; two seeds are independent")
    add("--refine", choices=("auto", "yes", "no"), help="sequential Monte Carlo (default: where the weights need it)")
    add("--steps", type=_whole(1), metavar="N", help="jumps of the flow map (default: chosen by training)")
    add("--energy", choices=("auto", "context"), help="context leaves every force to OpenMM, which is slower")
    add = groups[0].add_argument
    add("--architecture", choices=("internal", "cartesian"), help=_default("architecture"))
    add("--train-for", type=duration, metavar="TIME", help="train this long, for a better model than the default")
    add("--no-cache", dest="cache", action="store_false", help="neither read nor write the cache of trained models")
    add = groups[1].add_argument
    add("-o", "--output", type=Path, metavar="FOLDER", help="default: the input's name with -results, in this folder")
    add("--frames", type=_whole(0), metavar="N", help=f"equally weighted frames to write ({_default('frames')})")
    add("--format", type=str.lower, choices=TRAJECTORY_FORMATS, help=f"of those frames ({_default('format')})")
    add("--no-plots", dest="plots", action="store_false", help="draw no plots")
    add = groups[2].add_argument
    limit = f"default: {time_limit / 3600:g}h" if time_limit else "default: none"
    add(
        "--time-limit",
        type=duration,
        default=time_limit,
        metavar="TIME",
        help=f"for a molecule, as 90, 10m or 2h: training is shortened to fit, and the run stops there ({limit})",
    )
    add("--device", help="where the model runs: cpu, cuda or cuda:1")
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler's address, or its scheduler file")
    return groups


def _default(name: str) -> str:
    return f"default: {getattr(Settings, name)}"


def _whole(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if text.isdecimal() and int(text) >= least:
            return int(text)
        value = _number(text)
        if not (value.is_integer() and value >= least):
            raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, not {text!r}")
        return int(value)

    return convert


def _quantity(expected: str, units: dict[str, int]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        suffix = text[-1:].lower()
        value = _number(text[:-1]) * units[suffix] if suffix in units else _number(text)
        if not 0 < value < _LARGEST_NUMBER:
            raise argparse.ArgumentTypeError(f"expected a positive number of {expected}, not {text!r}")
        return value

    return convert


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _torsion(text: str) -> list[int | str]:
    atoms = [atom.strip() for atom in text.split(",")]
    if len(atoms) not in (2, 4):
        raise argparse.ArgumentTypeError(f"expected two or four atoms with commas between them, not {text!r}")
    return [int(atom) if atom.isdecimal() else atom for atom in atoms]


def _file(text: str) -> str:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return str(Path(text).resolve())


def _force_field(text: str) -> str:
    """A file, or else the name of one that comes with OpenMM."""
    return _file(text) if Path(text).is_file() else text
