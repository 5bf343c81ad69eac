"""The files that users name, and the refusal when one cannot be written."""

import os
from pathlib import Path

from openmmfalcon.errors import FalconError
from openmmfalcon.io.atomic import write_atomically


def file_path(path: str | os.PathLike[str], noun: str) -> Path:
    """The file that a user's argument names."""
    if not isinstance(path, str | os.PathLike):
        raise FalconError(f"The {noun} file is named by a path, not by {type(path).__name__}.")
    return Path(path).expanduser()


def write_failure(noun: str, path: Path, error: Exception) -> FalconError:
    """The refusal to raise when an atomic write has failed."""
    return FalconError(
        f"Cannot write the {noun} to {path}: {getattr(error, 'strerror', None) or error}. Any earlier file there is "
        "unchanged. Choose a file in a folder that exists, is writable and has free space."
    )


def write_file(path: str | os.PathLike[str], noun: str, data: bytes) -> None:
    """Write atomically: a failure raises FalconError and leaves any earlier file intact."""
    path = file_path(path, noun)
    try:
        write_atomically(path, data)
    except OSError as error:
        raise write_failure(noun, path, error) from error
