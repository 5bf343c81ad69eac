"""A model with everything that is stored beside its weights."""

from dataclasses import asdict, dataclass

import torch
from torch import nn

from openmmfalcon.errors import FalconError
from openmmfalcon.io.model_file import StoredModel
from openmmfalcon.model.design import Design, design_model
from openmmfalcon.model.proposal import Proposal
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.training.record import TrainingRecord


@dataclass
class Model:
    """`molecule` is the molecule's identity. `target` names the energy and temperature, where they can be named."""

    design: Design
    proposal: Proposal
    record: TrainingRecord
    molecule: str
    target: str | None

    @classmethod
    def untrained(cls, molecule: Molecule, sites: nn.Module, target: str | None, generator: torch.Generator) -> "Model":
        design = design_model(molecule)
        return cls(design, Proposal(design, molecule, sites, generator), TrainingRecord(), molecule.identity, target)

    @classmethod
    def restored(cls, stored: StoredModel, molecule: Molecule, sites: nn.Module, target: str | None) -> "Model":
        """The stored model for `molecule`. For another target it keeps its weights, and its training starts over."""
        fields = stored.metadata
        if fields.get("molecule") != molecule.identity:
            raise FalconError(
                "The model was trained for another molecule: the atoms, their order, the bonds, the constraints or the "
                "held configuration differ. Leave out `model` to train one for this System."
            )
        try:
            design, record = Design.from_json(fields["design"]), TrainingRecord(**fields["record"])
            proposal = Proposal(design, molecule, sites, torch.Generator())
            proposal.load_state_dict(stored.tensors)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FalconError(f"The model is damaged ({error!r}). Train and save a new one.") from error
        if fields["target"] != target:
            record = TrainingRecord()
        elif target is None:
            # The energy may have changed unseen, and only new walkers can tell whether the model still fits.
            record.uncovered = None
        return cls(design, proposal, record, molecule.identity, target)

    def stored(self) -> StoredModel:
        fields = {"design": asdict(self.design), "record": asdict(self.record)}
        return StoredModel(self.proposal.state_dict(), fields | {"molecule": self.molecule, "target": self.target})
