"""Model files: safetensors, so that reading one runs no code.

The header's text fields are `format`, `version`, `metadata` (JSON) and `checksum`. The checksum is the SHA-256 of the
whole file with that field's 64 digits set to zero.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from openmmfalcon.errors import FalconError
from openmmfalcon.io.atomic import write_atomically

FORMAT_VERSION = 1

_FORMAT = "openmmfalcon-model"
_BLANK_CHECKSUM = "0" * 64
_LARGEST_HEADER = 100_000_000  # safetensors' own limit, in bytes
_REMEDY = "Copy it again, or train and save a new model."


@dataclass(frozen=True, eq=False)
class StoredModel:
    """The contents of a model file: named tensors, and metadata that JSON can hold."""

    tensors: dict[str, torch.Tensor]
    metadata: dict[str, Any]


def write_model(path: str | os.PathLike[str], stored: StoredModel) -> None:
    """Write atomically: a failure raises FalconError and leaves any earlier file intact."""
    path = model_path(path)
    # safetensors refuses tensors that share memory or are not contiguous.
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in stored.tensors.items()
    }
    fields = {
        "format": _FORMAT,
        "version": str(FORMAT_VERSION),
        "metadata": json.dumps(stored.metadata),
        "checksum": _BLANK_CHECKSUM,
    }
    data = safetensors.torch.save(tensors, fields)
    try:
        write_atomically(path, _swap_checksum(data, _BLANK_CHECKSUM, hashlib.sha256(data).hexdigest()))
    except OSError as error:
        raise FalconError(
            f"Cannot write the model to {path}: {error.strerror or error}. Any earlier file there is unchanged. "
            "Choose a file in a folder that exists, is writable and has free space."
        ) from error


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    """Read onto the CPU. A missing, damaged or foreign file, or another format version, raises FalconError."""
    path = model_path(path)
    try:
        with path.open("rb") as file:
            fields = _read_fields(file, path)
            file.seek(0)
            data = file.read()
    except OSError as error:
        raise FalconError(f"Cannot read the model file {path}: {error.strerror or error}. Check the path.") from error
    version, checksum = str(fields.get("version")), str(fields.get("checksum"))
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise FalconError(
            f"The model file {path} comes from a newer openmmfalcon: it has format {version}, and this release reads "
            f"format {FORMAT_VERSION}. Upgrade openmmfalcon, or train a new model."
        )
    if hashlib.sha256(_swap_checksum(data, checksum, _BLANK_CHECKSUM)).hexdigest() != checksum:
        raise FalconError(f"The model file {path} is damaged: its checksum does not match. {_REMEDY}")
    if int(version) < FORMAT_VERSION:
        raise FalconError(f"The model file {path} has format {version}, which is too old. Train and save a new model.")
    return StoredModel(safetensors.torch.load(data), json.loads(fields["metadata"]))


def model_path(path: str | os.PathLike[str]) -> Path:
    """The file that a user's argument names."""
    if not isinstance(path, str | os.PathLike):
        raise FalconError(f"A model file is named by a path, not by {type(path).__name__}.")
    return Path(path).expanduser()


def _read_fields(file: BinaryIO, path: Path) -> dict[str, Any]:
    """The header's text fields. safetensors gives them only by opening the path again, when it may have changed."""
    length = int.from_bytes(file.read(8), "little")
    try:
        fields = json.loads(file.read(length if length <= _LARGEST_HEADER else 0))["__metadata__"]
        if fields["format"] == _FORMAT:
            return fields
    except (ValueError, KeyError, TypeError):
        pass
    raise FalconError(
        f"{path} is not an openmmfalcon model file, or its header is damaged. "
        f"Model files are written by FalconSampler.save. {_REMEDY}"
    )


def _swap_checksum(data: bytes, old: str, new: str) -> bytes:
    return data.replace(f'"checksum":"{old}"'.encode(errors="replace"), f'"checksum":"{new}"'.encode(), 1)
