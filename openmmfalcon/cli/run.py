"""One molecule, from its files to its results."""

import json
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

from openmmfalcon import arguments
from openmmfalcon.batched_energy import BatchedEnergy
from openmmfalcon.cli import output
from openmmfalcon.cli.files import digest
from openmmfalcon.cli.inputs import Input
from openmmfalcon.cli.outcome import Report, Status, ended
from openmmfalcon.cli.results import Results
from openmmfalcon.cli.settings import Settings
from openmmfalcon.errors import UnreliableEstimateError
from openmmfalcon.progress import notify
from openmmfalcon.sampler import FalconSampler, Refine
from openmmfalcon.summary import labelled_lines

# The rest of a time limit is for the coverage check, the draws and the files.
_TRAINING_SHARE = 0.6
_REFINE: dict[str, Refine] = {"auto": "auto", "yes": True, "no": False}


def inspect(molecule: Input, settings: Settings) -> Report:
    """What would be sampled, and the energy of the given coordinates, to compare with another program's."""
    sampler = _sampler(molecule, settings)
    described, energy = _described(molecule), None
    lines = _input_lines(molecule)
    if molecule.positions is not None:
        energy = float(BatchedEnergy(molecule.system, energy="context").energies([molecule.positions])._value[0])
        lines += "\n" + labelled_lines({"start energy": [f"{energy:.3f} kJ/mol"]})
    return ended(Status.OK, "") | {
        "input": described | {"energy_kj_per_mol": energy},
        "summary": f"{lines}\n{sampler.summary()}",
    }


def sample(molecule: Input, settings: Settings, folder: Path, executor: Any = None) -> Report:
    """Write the results to `folder`. A refusal is a result too; after any other failure the folder is as it was."""
    started = monotonic()
    described = _described(molecule)
    for note in molecule.notes:
        notify(note)
    sampler = _sampler(molecule, settings)
    arguments.check_fits_in_memory(settings.draws + settings.frames, molecule.system.getNumParticles())
    with output.staging(folder) as stage:
        results = Results(stage)
        try:
            _train(sampler, settings)
            refine = _REFINE[settings.refine]
            ensemble = sampler.sample(settings.draws, steps=settings.steps, refine=refine, executor=executor)
        except UnreliableEstimateError as refusal:
            results.refuse_all(refusal)
        else:
            results.make(sampler, ensemble, settings)
        names = output.written_files(stage)
        parts = [f"{_input_lines(molecule)}\n{sampler.summary()}", *results.texts]
        report: Report = results.verdict() | {
            **results.values,
            "input": described,
            "settings": asdict(settings),
            "seconds": round(monotonic() - started, 1),
            "folder": str(folder.absolute()),
            "files": names,
            "summary": "\n\n".join([*parts, labelled_lines({"written to": [str(folder), ", ".join(names)]})]),
        }
        (stage / output.SUMMARY_TEXT).write_text(report["summary"] + "\n", encoding="utf-8", errors="replace")
        (stage / output.SUMMARY_JSON).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        output.publish(stage, report)
    return report


def _sampler(molecule: Input, settings: Settings) -> FalconSampler:
    return FalconSampler(
        molecule.system,
        molecule.positions,
        topology=molecule.topology,
        temperature=settings.temperature,
        seed=settings.seed,
        model=settings.model,
        cache=settings.cache,
        architecture=settings.architecture,
        energy=settings.energy,
        device=settings.device,
        hold=settings.hold,
        free=settings.free,
    )


def _train(sampler: FalconSampler, settings: Settings) -> None:
    trajectory = settings.train_on or None
    if settings.train_for:
        sampler.train(trajectory, time_limit=settings.train_for)
    elif trajectory or not sampler.is_trained:
        cap = settings.time_limit and _TRAINING_SHARE * settings.time_limit
        sampler.train(trajectory, time_limit=cap, thorough=False)


def _described(molecule: Input) -> dict[str, Any]:
    return {
        "source": molecule.source,
        "solvent": molecule.solvent,
        "particles": molecule.system.getNumParticles(),
        "constraints": molecule.system.getNumConstraints(),
        "notes": molecule.notes,
        "files": {str(file.absolute()): digest(file) for file in molecule.files},
    }


def _input_lines(molecule: Input) -> str:
    return labelled_lines({"input": [molecule.source, *molecule.notes], "solvent": [molecule.solvent]})
