"""The command's entry point."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from openmmfalcon.cli.files import expand
from openmmfalcon.cli.outcome import EXIT_CODES, Report, Status, guarded
from openmmfalcon.cli.output import check_output
from openmmfalcon.cli.parser import make_parser, settings_from
from openmmfalcon.cli.scheduler import connected
from openmmfalcon.cli.settings import Settings
from openmmfalcon.errors import FalconError

if TYPE_CHECKING:
    from openmmfalcon.cli.inputs import Input


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code. Results go to stdout, and progress and errors to stderr."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return EXIT_CODES[Status.BAD_INPUT]
    if arguments.quiet:
        logging.getLogger("openmmfalcon").setLevel(logging.WARNING)
    settings = settings_from(arguments)
    if arguments.command == "folder":
        report = guarded(partial(_folder, arguments, settings), None, "The same command goes on from here.")
    elif arguments.command == "inspect":
        report = guarded(partial(_inspect, arguments, settings), None, "")
    else:
        is_cached = settings.cache and settings.model is None
        kept = "Training so far is in the cache, and the next run goes on from it." if is_cached else ""
        report = guarded(partial(_sample, arguments, settings), settings.time_limit, kept)
    if text := json.dumps(report, indent=2) if arguments.json else report.get("summary"):
        encoding = sys.stdout.encoding
        # The results are written by now, so a narrow encoding or a reader such as `head` is no failure.
        with suppress(BrokenPipeError):
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if report["status"] != Status.OK:
        print(f"openmmfalcon: {report['status']}: {report['message']}", file=sys.stderr)
    return EXIT_CODES[report["status"]]


# Each command imports its work last, so that a mistake in the arguments or the files does not wait for torch.
def _sample(arguments: argparse.Namespace, settings: Settings) -> Report:
    files = expand(arguments.files)
    output = arguments.output or _default_output(arguments.files[0])
    check_output(output, arguments.overwrite, [*files, *map(Path, settings.train_on)])
    _check_times(settings)
    molecule = _read(files, settings)
    import torch

    from openmmfalcon.cli.run import sample

    if settings.threads:
        torch.set_num_threads(settings.threads)
    with connected(arguments.scheduler) as client:
        return sample(molecule, settings, output, client)


def _inspect(arguments: argparse.Namespace, settings: Settings) -> Report:
    molecule = _read(expand(arguments.files), settings)
    from openmmfalcon.cli.run import inspect

    return inspect(molecule, settings)


def _folder(arguments: argparse.Namespace, settings: Settings) -> Report:
    _check_times(settings)
    from openmmfalcon.cli.folder import sample_folder

    output = arguments.output or _default_output(arguments.folder)
    return sample_folder(arguments.folder, settings, output, arguments.scheduler, arguments.workers)


def _read(files: list[Path], settings: Settings) -> "Input":
    from openmmfalcon.cli.inputs import read_input

    return read_input(files, settings)


def _check_times(settings: Settings) -> None:
    if settings.train_for and settings.time_limit and settings.train_for >= settings.time_limit:
        raise FalconError(f"--train-for leaves no time to sample within --time-limit, {settings.time_limit:g} s.")


def _default_output(source: Path) -> Path:
    return Path(f"{source.resolve().name if source.is_dir() else source.stem}-results")
