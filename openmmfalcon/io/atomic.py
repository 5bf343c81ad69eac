"""Writes that happen whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at `path`, or the one it links to. After an OSError the old file is as it was."""
    with replacing(path) as (temporary,):
        temporary.write_bytes(data)


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Empty temporary files, which replace those at `paths` once the block has written them all without an error."""
    targets = [Path(os.path.realpath(path)) for path in paths]
    for path, target in zip(paths, targets, strict=True):
        # Renaming would replace a device or a write-protected file, which an ordinary write leaves alone.
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError(errno.EACCES, "It is not a writable file", str(path))
    temporaries: list[Path] = []
    try:
        for target in targets:
            # tempfile would make a file that only its owner can read.
            temporary = target.with_name(f".openmmfalcon-{secrets.token_hex(8)}.tmp")
            temporary.touch(exist_ok=False)
            temporaries.append(temporary)
        # A library may put a file of its own in the place of the one it is given.
        modes = [temporary.stat().st_mode for temporary in temporaries]
        yield temporaries
        for temporary, target, mode in zip(temporaries, targets, modes, strict=True):
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            elif temporary.stat().st_mode != mode:
                temporary.chmod(mode)
        for temporary, target in zip(temporaries, targets, strict=True):
            temporary.replace(target)
    finally:
        for temporary in temporaries:
            temporary.unlink(missing_ok=True)
