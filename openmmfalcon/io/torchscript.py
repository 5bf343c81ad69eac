"""TorchScript exports: the model's own code in one file, which `torch.jit.load` opens without this package.

Two extra files ride along. `openmmfalcon.json` says what the code is for. `openmmfalcon.safetensors` is the ordinary
model file, with the molecule's identity, the target's name and the training record.
"""

import copy
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openmm
import torch
from torch import Tensor, nn

from openmmfalcon.errors import FalconError
from openmmfalcon.io.model_file import StoredModel, model_path, read_model, write_model
from openmmfalcon.io.paths import write_file
from openmmfalcon.io.scripting import without_deprecation_warnings
from openmmfalcon.training.model import BaseModel

FORMAT_VERSION = 1

_DESCRIPTION, _MODEL = "openmmfalcon.json", "openmmfalcon.safetensors"


class Exported(nn.Module):
    """A proposal with its trained time grid. Chunks keep the working memory of a large batch small."""

    def __init__(self, proposal: Any, times: Tensor) -> None:
        super().__init__()
        self.proposal = proposal
        self.n_noise, self.n_particles = proposal.n_noise, proposal.n_particles
        self.batch_on_cpu = proposal.batch_on_cpu
        self.times = nn.Buffer(times)
        self.chunk = 2048

    def forward(self, noise: Tensor, times: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Positions (B, N, 3) in nm, log_q (B,) and sign (B,), from standard normal noise (B, n_noise)."""
        if noise.dim() != 2 or noise.shape[1] != self.n_noise:
            raise ValueError(f"The noise must have shape (batch, {self.n_noise}), not {noise.shape}.")
        noise = noise.to(self.times.dtype)
        if noise.shape[0] == 0:
            return noise.new_empty(0, self.n_particles, 3), noise.new_empty(0), noise.new_empty(0)
        grid = self.times if times is None else times
        parts = [self.proposal(part, grid) for part in noise.split(self.chunk)]
        return torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts]), torch.cat([p[2] for p in parts])


class ExportedProposal:
    """The code in a file, with the part of a proposal's interface that plain draws need."""

    def __init__(self, data: bytes) -> None:
        with without_deprecation_warnings():
            self._module = torch.jit.load(io.BytesIO(data), map_location="cpu")
        self.n_noise, self.n_particles = self._module.n_noise, self._module.n_particles
        self.batch_on_cpu, self.times = self._module.batch_on_cpu, self._module.times

    def __call__(self, noise: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The optimiser rewrites the code after a few calls, and its rounding would then depend on their number.
        with torch.jit.optimized_execution(False):
            return self._module(noise, times)


@dataclass(frozen=True, eq=False)
class TorchScriptFile:
    """A file from `write_torchscript`, whose code has not been loaded yet."""

    path: Path
    data: bytes
    description: dict[str, Any]
    stored: StoredModel

    @contextmanager
    def arguments_for(self, system: Any, positions: Any, temperature: Any) -> Iterator[dict[str, Any]]:
        """A sampler's arguments, with the file's values for what a bare System does not say.

        Refusals raised meanwhile name the file, since they may be about those values.
        """
        known = self.description
        if isinstance(system, openmm.System):
            if system.getNumParticles() != len(known["positions"]):
                raise FalconError(
                    f"{self.path} was exported for another molecule: it has {len(known['positions'])} particles, and "
                    f"the System has {system.getNumParticles()}. Use FalconSampler(system) to train a model for it."
                )
            positions = known["positions"] if positions is None else positions
            if temperature is None and not any(isinstance(f, openmm.AndersenThermostat) for f in system.getForces()):
                temperature = known["temperature"]
        arguments = {"positions": positions, "temperature": temperature, "hold": known["hold"], "free": known["free"]}
        try:
            yield arguments | {"model": self.stored}
        except FalconError as error:
            raise FalconError(
                f"{self.path} cannot be used with these arguments. If it was exported for another molecule, use "
                f"FalconSampler(system) to train a model for this one. The cause: {error}"
            ) from error

    def code_for(self, model: BaseModel) -> ExportedProposal | None:
        """The file's code, if `model` has kept the file's coverage result.

        Otherwise its weights may yet be trained, or it may differ in the labelling, constraints or masses, all of which
        are built into the code.
        """
        if not model.record.is_covered:
            return None
        try:
            return ExportedProposal(self.data)
        except RuntimeError as error:
            raise FalconError(
                f"torch {torch.__version__} cannot load the code in {self.path}, which torch "
                f"{self.description['torch']} wrote. Install that release, or export the model again. ({error})"
            ) from error


def write_torchscript(path: str | os.PathLike[str], model: BaseModel, times: Tensor, temperature: float) -> None:
    """Write atomically: a failure raises FalconError and leaves any earlier file intact."""
    module = Exported(copy.deepcopy(model.proposal), times.clone()).cpu().requires_grad_(False).eval()
    description = {
        "version": FORMAT_VERSION,
        "torch": torch.__version__,
        "temperature": temperature,
        "positions": model.molecule.positions.tolist(),
        "hold": model.molecule.hold,
        "free": model.molecule.free,
    }
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, _MODEL), model.stored())
        extra_files = {_DESCRIPTION: json.dumps(description), _MODEL: Path(folder, _MODEL).read_bytes()}
    buffer = io.BytesIO()
    with without_deprecation_warnings():
        torch.jit.save(torch.jit.script(module), buffer, extra_files)
    write_file(path, "export", buffer.getvalue())


def read_torchscript(path: str | os.PathLike[str]) -> TorchScriptFile:
    """A missing, damaged or foreign file raises FalconError. None of its code runs."""
    path = model_path(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FalconError(f"Cannot read the TorchScript file {path}: {error.strerror}. Check the path.") from error
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # torch does not verify the checksums.
            members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        description, model = json.loads(members[f"extra/{_DESCRIPTION}"]), members[f"extra/{_MODEL}"]
        version = description["version"]
    except Exception as error:  # Damage surfaces as the error of whichever decoder meets it.
        raise FalconError(
            f"{path} is damaged, or is not a file from FalconSampler.export. Copy or export it again. "
            "A file from FalconSampler.save opens with FalconSampler(system, model=path)."
        ) from error
    if version != FORMAT_VERSION:
        raise FalconError(
            f"{path} has export format {version}, and this release reads format {FORMAT_VERSION}. "
            "Upgrade openmmfalcon, or export the model again."
        )
    with tempfile.TemporaryDirectory() as folder:
        # Under the export's own name, which a refusal then shows.
        Path(folder, path.name).write_bytes(model)
        return TorchScriptFile(path, data, description, read_model(Path(folder, path.name)))
