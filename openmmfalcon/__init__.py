"""A Boltzmann generator for OpenMM."""

import importlib
from typing import TYPE_CHECKING, Any

from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.version import __version__

if TYPE_CHECKING:
    from openmmfalcon.analysis.conformer_table import Conformer, ConformerTable
    from openmmfalcon.analysis.surface import Surface
    from openmmfalcon.architectures import Cartesian
    from openmmfalcon.batched_energy import BatchedEnergy
    from openmmfalcon.bias.torsion_bias import TorsionBias
    from openmmfalcon.ensemble import Ensemble
    from openmmfalcon.estimate import Estimate
    from openmmfalcon.sampler import FalconSampler
    from openmmfalcon.seeding import Seeds

__all__ = [
    "BatchedEnergy",
    "Cartesian",
    "Conformer",
    "ConformerTable",
    "Ensemble",
    "Estimate",
    "FalconError",
    "FalconSampler",
    "Seeds",
    "Surface",
    "TorsionBias",
    "UnreliableEstimateError",
    "__version__",
]

# Imported on first use, so that the command answers --help without waiting for torch.
_MODULES = {
    "BatchedEnergy": "batched_energy",
    "Cartesian": "architectures",
    "Conformer": "analysis.conformer_table",
    "ConformerTable": "analysis.conformer_table",
    "Ensemble": "ensemble",
    "Estimate": "estimate",
    "FalconSampler": "sampler",
    "Seeds": "seeding",
    "Surface": "analysis.surface",
    "TorsionBias": "bias.torsion_bias",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
