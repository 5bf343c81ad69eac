"""Model files: named tensors and metadata, in the checksummed container."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from openmmfalcon.io.atomic import write_atomically
from openmmfalcon.io.container import Container, file_path, write_failure

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class StoredModel:
    """The contents of a model file: named tensors, and metadata that JSON can hold."""

    tensors: dict[str, torch.Tensor]
    metadata: dict[str, Any]


def write_model(path: str | os.PathLike[str], stored: StoredModel) -> None:
    """Write atomically: a failure raises FalconError and leaves any earlier file intact."""
    write_model_bytes(path, encode_model(stored))


def encode_model(stored: StoredModel) -> bytes:
    arrays = {name: tensor.numpy(force=True) for name, tensor in stored.tensors.items()}
    return _container().encode(arrays, stored.metadata)


def write_model_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """As `write_model`, for a model in any encoding."""
    path = model_path(path)
    try:
        write_atomically(path, data)
    except OSError as error:
        raise write_failure("model", path, error) from error


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    """Read onto the CPU. A missing, damaged or foreign file, or another format version, raises FalconError."""
    return _as_tensors(*_container().read(path))


def decode_model(data: bytes, path: Path) -> StoredModel:
    """As `read_model`, from the bytes of `encode_model` that the file at `path` held."""
    return _as_tensors(*_container().decode(data, path))


def model_path(path: str | os.PathLike[str]) -> Path:
    """The file that a user's argument names."""
    return file_path(path, "model")


def _as_tensors(arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> StoredModel:
    return StoredModel({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, metadata)


def _container() -> Container:
    return Container("model", FORMAT_VERSION, "FalconSampler.save", "train and save a new model")
