"""The container of model and ensemble files: safetensors, so that reading one runs no code.

The header's text fields are `format`, `version`, `metadata` (JSON) and `checksum`. The checksum is the SHA-256 of the
whole file with that field's 64 digits set to zero. Neither writing nor reading holds the arrays twice.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from openmmfalcon.errors import FalconError
from openmmfalcon.io.atomic import replacing
from openmmfalcon.io.paths import file_path, write_failure
from openmmfalcon.machine import free_memory

Stored = tuple[dict[str, np.ndarray], dict[str, Any]]

_BLANK_CHECKSUM = "0" * 64
_LARGEST_HEADER = 100_000_000  # safetensors' own limit, in bytes


@dataclass(frozen=True)
class Container:
    """One kind of file. For messages, `writer` is the method that makes one and `remedy` says how to get another."""

    noun: str
    version: int
    writer: str
    remedy: str

    def write(self, path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray], metadata: dict[str, Any]) -> None:
        """Write atomically: a failure raises FalconError and leaves any earlier file intact."""
        path = file_path(path, self.noun)
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        fields = {
            "format": f"openmmfalcon-{self.noun}",
            "version": str(self.version),
            "metadata": json.dumps(metadata),
            "checksum": _BLANK_CHECKSUM,
        }
        try:
            with replacing(path) as (temporary,):
                safetensors.numpy.save_file(contiguous, temporary, fields)
                with temporary.open("r+b") as file:
                    checksum = hashlib.file_digest(file, "sha256").hexdigest()
                    header = _read_header(file)
                    file.seek(0)
                    file.write(_swap_checksum(header, _BLANK_CHECKSUM, checksum))
        except (OSError, safetensors.SafetensorError) as error:
            raise write_failure(self.noun, path, error) from error

    def read(self, path: str | os.PathLike[str]) -> Stored:
        """Arrays and metadata. A missing, damaged or foreign file, or another format version, raises FalconError.

        safetensors' own readers copy every array, and open the path again when it may have changed.
        """
        path = file_path(path, self.noun)
        try:
            with path.open("rb") as file:
                header = _read_header(file)
                entries = self._entries(header, path)
                size, free = os.fstat(file.fileno()).st_size, free_memory()
                if size > free:
                    raise FalconError(f"{path} needs {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free.")
                data = np.fromfile(file, np.uint8)
        except OSError as error:
            reason = error.strerror or error
            raise FalconError(f"Cannot read the {self.noun} file {path}: {reason}. Check the path.") from error
        return self._checked(header, entries, data, path)

    def _checked(self, header: bytes, entries: dict[str, Any], data: np.ndarray, path: Path) -> Stored:
        name, fields = f"The {self.noun} file {path}", entries.pop("__metadata__")
        version, checksum = str(fields.get("version")), str(fields.get("checksum"))
        if version.isdecimal() and int(version) > self.version:
            raise FalconError(
                f"{name} comes from a newer openmmfalcon: it has format {version}, and this release reads format "
                f"{self.version}. Upgrade openmmfalcon, or {self.remedy}."
            )
        digest = hashlib.sha256(_swap_checksum(header, checksum, _BLANK_CHECKSUM))
        digest.update(data.data)
        if digest.hexdigest() != checksum:
            raise FalconError(f"{name} is damaged: its checksum does not match. Copy it again, or {self.remedy}.")
        if int(version) < self.version:
            raise FalconError(f"{name} has format {version}, which is too old. {self.remedy.capitalize()}.")
        return {key: _view(data, **entry) for key, entry in entries.items()}, json.loads(fields["metadata"])

    def _entries(self, header: bytes, path: Path) -> dict[str, Any]:
        try:
            entries = json.loads(header[8:])
            if entries["__metadata__"]["format"] == f"openmmfalcon-{self.noun}":
                return entries
        except (ValueError, KeyError, TypeError):
            pass
        raise FalconError(
            f"{path} is not an openmmfalcon {self.noun} file, or its header is damaged. Such files are written by "
            f"{self.writer}. Copy it again, or {self.remedy}."
        )


def _read_header(file: BinaryIO) -> bytes:
    """The header's length in eight bytes, and its JSON."""
    file.seek(0)
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    return prefix + file.read(length if length <= _LARGEST_HEADER else 0)


def _swap_checksum(header: bytes, old: str, new: str) -> bytes:
    return header.replace(f'"checksum":"{old}"'.encode(errors="replace"), f'"checksum":"{new}"'.encode(), 1)


def _view(data: np.ndarray, dtype: str, shape: list[int], data_offsets: list[int]) -> np.ndarray:
    """One array of the file. A `dtype` is a letter and a number of bits, such as F32."""
    code = "?" if dtype == "BOOL" else f"<{dtype[0].lower()}{int(dtype[1:]) // 8}"
    return data[slice(*data_offsets)].view(code).reshape(shape)
