"""A sampler described in words."""

from openmmfalcon.molecule.coordinates import Kind
from openmmfalcon.training.model import Model
from openmmfalcon.training.record import TrainingRecord


def summarise(model: Model, temperature: float, scorer: str) -> str:
    """One labelled line for each fact."""
    molecule, zmatrix = model.molecule, model.design.zmatrix
    sampled = []
    for row in (zmatrix.rows[each.row] for each in zmatrix.soft):
        if row.kind is Kind.OFFSET:
            sampled.append(f"inversion at {molecule.label(row.parent)}")
        elif row.kind is Kind.CLOSURE:
            sampled.append(f"ring pucker at {molecule.label(row.atom)}")
        else:
            sampled.append(f"torsion about {molecule.label(row.tail)}-{molecule.label(row.parent)}")
    sections = {
        "molecule": [f"{molecule.n_particles} particles, {len(molecule.constraints)} constraints"],
        "temperature": [f"{temperature:g} K"],
        "held": molecule.held.describe(molecule.label) or ["nothing"],
        "sampled": [*sampled, f"{len(zmatrix.stiff)} stiff coordinates: bonds, angles and narrow dihedrals"],
        "energies": [scorer],
        "device": ["cpu"],
        "model": [_state(model.record)],
        "notes": list(molecule.notes),
    }
    return "\n".join(
        f"{'' if index else name:<13}{line}" for name, lines in sections.items() for index, line in enumerate(lines)
    )


def _state(record: TrainingRecord) -> str:
    if not record.rounds:
        return "not trained yet"
    trained = f"trained for {record.seconds:.0f} s{'' if record.finished else ' (cut short)'}"
    return trained if record.ess is None else f"{trained}, {record.steps}-step flow map, ESS about {record.ess:.2f}"
