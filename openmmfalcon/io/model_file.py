"""Model files: named tensors and metadata, in the checksummed container."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from openmmfalcon.io.container import Container
from openmmfalcon.io.paths import file_path

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class StoredModel:
    """The contents of a model file: named tensors, and metadata that JSON can hold."""

    tensors: dict[str, torch.Tensor]
    metadata: dict[str, Any]


def write_model(path: str | os.PathLike[str], stored: StoredModel) -> None:
    """Write atomically: a failure raises FalconError and leaves any earlier file intact."""
    arrays = {name: tensor.numpy(force=True) for name, tensor in stored.tensors.items()}
    _container().write(path, arrays, stored.metadata)


def read_model(path: str | os.PathLike[str]) -> StoredModel:
    """Read onto the CPU. A missing, damaged or foreign file, or another format version, raises FalconError."""
    arrays, metadata = _container().read(path)
    return StoredModel({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, metadata)


def model_path(path: str | os.PathLike[str]) -> Path:
    """The file that a user's argument names."""
    return file_path(path, "model")


def _container() -> Container:
    return Container("model", FORMAT_VERSION, "FalconSampler.save", "train and save a new model")
