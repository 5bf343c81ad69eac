"""Imports of packages that only some features need."""

import importlib
from types import ModuleType

from openmmfalcon.errors import FalconError


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """`module`, or a refusal that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FalconError(f'{purpose} needs {module}. In the source folder, run: pip install ".[{extra}]"') from error
