"""A Cartesian model with everything that is stored beside its weights."""

from dataclasses import asdict, dataclass, field, replace
from typing import Self

import torch
from torch import nn

from openmmfalcon.errors import UnreliableEstimateError
from openmmfalcon.inference.diagnostics import MAX_UNCOVERED
from openmmfalcon.inference.witnesses import Witnesses, weigh_witnesses
from openmmfalcon.io.model_file import StoredModel
from openmmfalcon.model.cartesian import CartesianDesign, CartesianProposal
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.training.cartesian_fit import Recipe
from openmmfalcon.training.model import BaseModel
from openmmfalcon.training.record import TrainingRecord

_WITNESS_NAMES = [f"witnesses.{name}" for name in Witnesses._fields]


@dataclass
class CartesianModel(BaseModel):
    """Every grid makes it another proposal, so it keeps the witnesses of its coverage check to check the others."""

    architecture, grid, most_frames = "cartesian", "edm", 100_000

    design: CartesianDesign
    proposal: CartesianProposal
    recipe: Recipe = field(default_factory=Recipe)
    witnesses: Witnesses | None = None
    _checked: dict[tuple[int, str], list[float]] = field(default_factory=dict)

    @classmethod
    def untrained(
        cls,
        design: CartesianDesign,
        recipe: Recipe,
        molecule: Molecule,
        sites: nn.Module,
        target: str | None,
        generator: torch.Generator,
    ) -> Self:
        proposal = CartesianProposal(design, molecule, sites, generator)
        return cls(design, proposal, TrainingRecord(), molecule, target, recipe)

    def stored(self) -> StoredModel:
        stored = super().stored()
        witnesses = dict(zip(_WITNESS_NAMES, self.witnesses, strict=True)) if self.witnesses else {}
        return StoredModel(stored.tensors | witnesses, stored.metadata | {"recipe": asdict(self.recipe)})

    def check_against(self, witnesses: Witnesses) -> list[float]:
        """Keep these witnesses, and return their heavy shares on the model's own grid."""
        self.witnesses, self._checked = witnesses, {}
        return weigh_witnesses(self.proposal, witnesses, self.times())

    def heavy_shares(self, steps: int | None = None, grid: str | None = None) -> list[float]:
        steps, grid = key = steps or self.record.steps, grid or self.grid
        if key == (self.record.steps, self.grid):
            return super().heavy_shares()
        if key not in self._checked:
            assert self.witnesses is not None
            self._checked[key] = weigh_witnesses(self.proposal, self.witnesses, self.times(steps, grid))
        if (uncovered := self._checked[key][-1]) > MAX_UNCOVERED:
            raise UnreliableEstimateError(
                f"With steps={steps} on the {grid} grid, the model all but never proposes about {uncovered:.0%} of the "
                "distribution, so its answers would be wrong. Leave out `steps` and `grid`, or take more steps."
            )
        return self._checked[key]

    def sampled(self) -> list[str]:
        design, size = self.design, sum(parameter.numel() for parameter in self.proposal.parameters())
        return [
            f"{self.proposal.n_noise} centred Cartesian coordinates",
            f"by a DiT of width {design.width}, {design.blocks} blocks and {size:,} parameters",
        ]

    @classmethod
    def _rebuilt(
        cls,
        stored: StoredModel,
        swaps: dict[int, int],
        sites: nn.Module,
        record: TrainingRecord,
        molecule: Molecule,
        target: str | None,
    ) -> Self:
        design = CartesianDesign(**stored.metadata["design"])
        design = replace(design, atoms=[swaps.get(atom, atom) for atom in design.atoms])
        proposal = CartesianProposal(design, molecule, sites, torch.Generator())
        proposal.load_state_dict({name: part for name, part in stored.tensors.items() if name not in _WITNESS_NAMES})
        witnesses = Witnesses(*(stored.tensors[name] for name in _WITNESS_NAMES)) if record.heavy_shares else None
        return cls(design, proposal, record, molecule, target, Recipe(**stored.metadata["recipe"]), witnesses)
