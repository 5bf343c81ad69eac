"""A sampler described in words."""

from collections.abc import Mapping, Sequence

from openmmfalcon.training.model import BaseModel
from openmmfalcon.training.record import TrainingRecord


def summarise(model: BaseModel, temperature: float, scorer: str) -> str:
    """One labelled line for each fact."""
    molecule = model.molecule
    sections = {
        "molecule": [f"{molecule.n_particles} particles, {len(molecule.constraints)} constraints"],
        "temperature": [f"{temperature:g} K"],
        "held": molecule.held.describe(molecule.label) or ["nothing"],
        "sampled": model.sampled(),
        "energies": [scorer],
        "device": [str(model.proposal.times.device)],
        "model": [_state(model.record)],
        "notes": list(molecule.notes),
    }
    return labelled_lines(sections)


def labelled_lines(sections: Mapping[str, Sequence[str]]) -> str:
    """Each section's lines, with its name beside the first."""
    return "\n".join(
        f"{'' if index else name:<13}{line}" for name, lines in sections.items() for index, line in enumerate(lines)
    )


def _state(record: TrainingRecord) -> str:
    if not record.rounds:
        return "not trained yet"
    trained = f"trained for {record.seconds:.0f} s{'' if record.finished else ' (cut short)'}"
    return trained if record.ess is None else f"{trained}, {record.steps}-step flow map, ESS about {record.ess:.2f}"
