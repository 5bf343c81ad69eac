"""A model with everything that is stored beside its weights."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from openmmfalcon.errors import FalconError
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.io.model_file import StoredModel
from openmmfalcon.model.design import Design
from openmmfalcon.model.designer import design_model
from openmmfalcon.model.proposal import Proposal
from openmmfalcon.molecule.coordinates import Kind
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.training.record import TrainingRecord

# Raised whenever the check gets stricter, so that a stored model that passed a weaker one is checked again.
_COVERAGE_CHECK = 2


@dataclass
class BaseModel(ABC):
    """What both architectures share.

    Attributes:
        target: Names the energy function and the temperature, or is None where they cannot be named.
        grid: The kind of time grid that the model is tuned and checked on.
        most_frames: How many frames of a trajectory its training can use.
    """

    architecture: ClassVar[str]
    grid: ClassVar[str]
    most_frames: ClassVar[int]

    design: Any
    proposal: Any
    record: TrainingRecord
    molecule: Molecule
    target: str | None

    @classmethod
    def restored(cls, stored: StoredModel, molecule: Molecule, sites: nn.Module, target: str | None) -> Self:
        """The stored model for `molecule`. For another target it keeps its weights, and its training starts over."""
        fields = stored.metadata
        try:
            swaps = molecule.swaps_from(fields["molecule"], fields["signs"])
            if swaps is None:
                raise FalconError(
                    "The model was trained for another molecule: the atoms, their order, the bonds, the constraints or "
                    "the held configuration differ. Leave out `model` to train one for this System."
                )
            record = TrainingRecord(**fields["record"]) if fields["target"] == target else TrainingRecord()
            if target is None or swaps or fields.get("coverage_check") != _COVERAGE_CHECK:
                # The energy may differ unseen, or tell the swapped atoms apart. Only new walkers can show that.
                record.heavy_shares = None
            return cls._rebuilt(stored, swaps, sites, record, molecule, target)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FalconError(f"The model is damaged ({error!r}). Train and save a new one.") from error

    def stored(self) -> StoredModel:
        fields = {
            "architecture": self.architecture,
            "molecule": self.molecule.identity,
            "signs": [centre.sign for centre in self.molecule.held.centres],
            "target": self.target,
            "coverage_check": _COVERAGE_CHECK,
            "design": asdict(self.design),
            "record": asdict(self.record),
        }
        return StoredModel(self.proposal.state_dict(), fields)

    def times(self, steps: int | None = None, grid: str | None = None) -> Tensor:
        """A time grid on the model's device; by default the one that training chose."""
        return time_grid(steps or self.record.steps, self.grid if grid is None else grid).to(self.proposal.times.device)

    def heavy_shares(self, steps: int | None = None, grid: str | None = None) -> list[float]:
        """The coverage check's result for draws along that grid. The model must have been checked."""
        assert self.record.heavy_shares is not None
        return self.record.heavy_shares

    @abstractmethod
    def sampled(self) -> list[str]:
        """The coordinates that it draws, in words."""

    @classmethod
    @abstractmethod
    def _rebuilt(
        cls,
        stored: StoredModel,
        swaps: dict[int, int],
        sites: nn.Module,
        record: TrainingRecord,
        molecule: Molecule,
        target: str | None,
    ) -> Self:
        """With the stored design and weights, and these atoms renamed."""


@dataclass
class Model(BaseModel):
    """The internal architecture. Its warp covers the torsions whatever the flow map does, on any grid."""

    architecture, grid, most_frames = "internal", "uniform", 10_000

    design: Design
    proposal: Proposal

    @classmethod
    def untrained(cls, molecule: Molecule, sites: nn.Module, target: str | None, generator: torch.Generator) -> "Model":
        design = design_model(molecule)
        return cls(design, Proposal(design, molecule, sites, generator), TrainingRecord(), molecule, target)

    def sampled(self) -> list[str]:
        label, zmatrix = self.molecule.label, self.design.zmatrix
        lines = []
        for row in (zmatrix.rows[each.row] for each in zmatrix.soft):
            if row.kind is Kind.OFFSET:
                lines.append(f"inversion at {label(row.parent)}")
            elif row.kind is Kind.CLOSURE:
                lines.append(f"ring pucker at {label(row.atom)}")
            else:
                lines.append(f"torsion about {label(row.tail)}-{label(row.parent)}")
        return [*lines, f"{len(zmatrix.stiff)} stiff coordinates: bonds, angles and narrow dihedrals"]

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
        design = Design.from_json(stored.metadata["design"])
        design = replace(design, zmatrix=design.zmatrix.relabelled(swaps))
        proposal = Proposal(design, molecule, sites, torch.Generator())
        proposal.load_state_dict(stored.tensors)
        return cls(design, proposal, record, molecule, target)
