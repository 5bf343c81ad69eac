"""The choice of architecture, and the models that it leads to."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import nn

from openmmfalcon import arguments
from openmmfalcon.errors import FalconError
from openmmfalcon.flow.losses import OBJECTIVES
from openmmfalcon.io.model_file import StoredModel
from openmmfalcon.model.cartesian import CartesianDesign
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.training.cartesian_fit import Recipe
from openmmfalcon.training.cartesian_model import CartesianModel
from openmmfalcon.training.model import BaseModel, Model

# So few atoms do not need the paper's network, and a small one trains on a CPU.
_MOST_ATOMS_FOR_SMALL = 5
_SMALL_SIZES = {"width": 32, "blocks": 3, "heads": 2, "conditioning": 32}


@dataclass(frozen=True, kw_only=True)
class Cartesian:
    """`architecture="cartesian"` with other sizes or another training recipe. None leaves a setting at its default.

    Attributes:
        width, blocks, heads, conditioning: The DiT's sizes; the paper's are 192, 6, 6 and 64.
        objective: "meanflow" for FALCON, or "additive" for FALCON-A.
        cycle_weight: The weight of the loss that keeps the jumps invertible; the paper's is 10.
        learning_rate: AdamW's peak rate; the paper's is 5e-4.
        batch_size, iterations: The length of a training that has no time limit.
    """

    width: int | None = None
    blocks: int | None = None
    heads: int | None = None
    conditioning: int | None = None
    objective: Literal["meanflow", "additive"] | None = None
    cycle_weight: float | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    iterations: int | None = None

    def __post_init__(self) -> None:
        for name, value in _given(self).items():
            object.__setattr__(self, name, _checked(value, name))


Architecture = Literal["internal", "cartesian"] | Cartesian


def check_architecture(architecture: Any) -> None:
    if architecture not in ("internal", "cartesian") and not isinstance(architecture, Cartesian):
        raise FalconError(f"architecture must be 'internal', 'cartesian' or a Cartesian(...), not {architecture!r}.")


class ModelMaker:
    """Makes and restores one molecule's models, on the CPU and trainable in any mode. `target` is as in `BaseModel`."""

    def __init__(self, architecture: Architecture, molecule: Molecule, sites: nn.Module, target: str | None) -> None:
        self._is_cartesian = architecture != "internal"
        self._given = _given(architecture) if isinstance(architecture, Cartesian) else {}
        self._settings = _defaults(len(molecule.atoms), self._given.get("width")) | self._given
        self._molecule, self._sites, self._target = molecule, sites, target

    @property
    def key(self) -> Any:
        """What tells its models from others in the cache."""
        return ["cartesian", self._settings] if self._is_cartesian else "internal"

    @torch.inference_mode(False)
    def untrained(self, generator: torch.Generator) -> BaseModel:
        if not self._is_cartesian:
            return Model.untrained(self._molecule, self._sites, self._target, generator)
        design = CartesianDesign.of(self._molecule, **_among(self._settings, CartesianDesign))
        if design.width % design.heads:
            raise FalconError(
                f"A width of {design.width} cannot be shared by {design.heads} heads. Set `heads` to a divisor of it."
            )
        recipe = Recipe(**_among(self._settings, Recipe))
        return CartesianModel.untrained(design, recipe, self._molecule, self._sites, self._target, generator)

    @torch.inference_mode(False)
    def restored(self, stored: StoredModel) -> BaseModel:
        """A file decides the architecture and the sizes. Settings of the recipe apply to further training."""
        found = stored.metadata.get("architecture", "internal")
        if found == "internal" and not self._is_cartesian:
            return Model.restored(stored, self._molecule, self._sites, self._target)
        if found != "cartesian":
            raise FalconError(
                f"The model has the architecture {found!r}, which is not the one asked for. Leave out `architecture` "
                "to use it, or `model` to train a new one."
            )
        model = CartesianModel.restored(stored, self._molecule, self._sites, self._target)
        for name, size in _among(self._given, CartesianDesign).items():
            if size != getattr(model.design, name):
                raise FalconError(
                    f"The model has {name}={getattr(model.design, name)}, not {size}. Leave out `{name}` to use it, or "
                    "`model` to train a new one."
                )
        model.recipe = replace(model.recipe, **_among(self._given, Recipe))
        return model


def _defaults(n_atoms: int, width: int | None) -> dict[str, Any]:
    """Those that are not the paper's. A wider network needs a lower learning rate."""
    if n_atoms > _MOST_ATOMS_FOR_SMALL:
        return {}
    rate = 1e-2 * min(1.0, _SMALL_SIZES["width"] / (width or 1))
    iterations = 1500 * max(1, n_atoms - 2)
    return _SMALL_SIZES | {"objective": "additive", "learning_rate": rate, "batch_size": 128, "iterations": iterations}


def _given(options: Cartesian) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if value is not None}


def _among(settings: dict[str, Any], kind: type) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in fields(kind) if field.name in settings}


def _checked(value: Any, name: str) -> Any:
    if name == "objective":
        arguments.check_choice(value, name, OBJECTIVES)
        return value
    if name == "cycle_weight":
        return arguments.real_number(value, name, "a number, 0 or more", lambda weight: 0 <= weight < math.inf)
    return arguments.real_number(value, name) if name == "learning_rate" else arguments.whole_number(value, name)
