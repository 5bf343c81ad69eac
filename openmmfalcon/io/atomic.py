"""Writes that happen whole or not at all."""

import errno
import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at `path`, or the one it links to. After an OSError the old file is as it was."""
    target = Path(os.path.realpath(path))
    exists = target.exists()
    # Renaming would replace a device or a write-protected file, which an ordinary write leaves alone.
    if exists and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "It is not a writable file", str(path))
    # tempfile would make a file that only its owner can read.
    temporary = target.with_name(f".openmmfalcon-{secrets.token_hex(8)}.tmp")
    file = temporary.open("xb")
    try:
        with file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exists:
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
