"""A model with everything that is stored beside its weights."""

from dataclasses import asdict, dataclass, replace

import torch
from torch import nn

from openmmfalcon.errors import FalconError
from openmmfalcon.io.model_file import StoredModel
from openmmfalcon.model.design import Design
from openmmfalcon.model.designer import design_model
from openmmfalcon.model.proposal import Proposal
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.training.record import TrainingRecord


@dataclass
class Model:
    """`target` names the energy function and the temperature, or is None where they cannot be named."""

    design: Design
    proposal: Proposal
    record: TrainingRecord
    molecule: Molecule
    target: str | None

    @classmethod
    def untrained(cls, molecule: Molecule, sites: nn.Module, target: str | None, generator: torch.Generator) -> "Model":
        design = design_model(molecule)
        return cls(design, Proposal(design, molecule, sites, generator), TrainingRecord(), molecule, target)

    @classmethod
    def restored(cls, stored: StoredModel, molecule: Molecule, sites: nn.Module, target: str | None) -> "Model":
        """The stored model for `molecule`. For another target it keeps its weights, and its training starts over."""
        fields = stored.metadata
        try:
            swaps = molecule.swaps_from(fields["molecule"], fields["signs"])
            if swaps is None:
                raise FalconError(
                    "The model was trained for another molecule: the atoms, their order, the bonds, the constraints or "
                    "the held configuration differ. Leave out `model` to train one for this System."
                )
            design = Design.from_json(fields["design"])
            design = replace(design, zmatrix=design.zmatrix.relabelled(swaps))
            proposal = Proposal(design, molecule, sites, torch.Generator())
            proposal.load_state_dict(stored.tensors)
            record = TrainingRecord(**fields["record"]) if fields["target"] == target else TrainingRecord()
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FalconError(f"The model is damaged ({error!r}). Train and save a new one.") from error
        if target is None or swaps:
            # The energy may differ unseen, or tell the swapped atoms apart. Only new walkers can show that.
            record.heavy_shares = None
        return cls(design, proposal, record, molecule, target)

    def stored(self) -> StoredModel:
        fields = {
            "molecule": self.molecule.identity,
            "signs": [centre.sign for centre in self.molecule.held.centres],
            "target": self.target,
            "design": asdict(self.design),
            "record": asdict(self.record),
        }
        return StoredModel(self.proposal.state_dict(), fields)
