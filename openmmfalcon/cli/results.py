"""The estimates, frames and plots of an ensemble. One that is refused is recorded, and the others go ahead."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from openmm import app

from openmmfalcon import plots
from openmmfalcon.cli import output
from openmmfalcon.cli.outcome import Report, Status, ended
from openmmfalcon.cli.settings import Settings
from openmmfalcon.ensemble import Ensemble
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.sampler import FalconSampler
from openmmfalcon.summary import labelled_lines

_ESTIMATES = {
    "free_energy": Ensemble.free_energy,
    "mean_energy": lambda ensemble: ensemble.average(ensemble.potential_energies),
}
_ADVICE = "Here, --draws draws more, --train-for trains for longer, and --steps and --refine are the options so named."


class Results:
    """Writes files to `folder`, and gathers JSON `values` and the paragraphs of the summary, `texts`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._refused: dict[str, str] = {}
        self.values: dict[str, Any] = dict.fromkeys([*_ESTIMATES, "conformers", "diagnostics"])
        self.values["refused"] = self._refused
        self.texts: list[str] = []

    def make(self, sampler: FalconSampler, ensemble: Ensemble, settings: Settings) -> None:
        sampler.save(self._folder / output.MODEL)
        ensemble.save(self._folder / output.ENSEMBLE)
        diagnostics = asdict(ensemble.diagnostics) | {"ess_fraction": ensemble.ess_fraction}
        self.values["diagnostics"] = {name: _json_value(value) for name, value in diagnostics.items()}
        self.texts.append(str(ensemble.diagnostics))
        self._estimate(ensemble)
        with self._attempt("conformers"):
            table = ensemble.conformers()
            self.values["conformers"] = table.rows()
            self.texts.append(str(table))
            table.to_mdtraj().save_pdb(str(self._folder / output.CONFORMERS))
        if settings.frames:
            with self._attempt("frames"):
                self._write_frames(ensemble.resample(settings.frames), settings.format)
        if settings.plots:
            self._plot(ensemble)
        self._list_refusals()

    def refuse_all(self, refusal: UnreliableEstimateError) -> None:
        """For a model that was not fit to draw from."""
        self._refused |= dict.fromkeys([*_ESTIMATES, "conformers"], str(refusal))
        self._list_refusals()

    def verdict(self) -> Report:
        if not self._refused:
            return ended(Status.OK, "")
        return ended(Status.REFUSED, f"{', '.join(map(_words, self._refused))}: {next(iter(self._refused.values()))}")

    def _estimate(self, ensemble: Ensemble) -> None:
        lines = {_words(name): ["refused"] for name in _ESTIMATES}
        for name, function in _ESTIMATES.items():
            with self._attempt(name):
                estimate = function(ensemble)
                value, error = float(estimate.value._value), float(estimate.error._value)
                self.values[name] = {"value": value, "error": error, "unit": "kJ/mol"}
                lines[_words(name)] = [str(estimate)]
        self.texts.append(labelled_lines(lines))

    def _write_frames(self, frames: Ensemble, suffix: str) -> None:
        frames.write_trajectory(self._folder / output.FRAMES[suffix])
        with (self._folder / output.TOPOLOGY).open("w", encoding="utf-8") as file:
            app.PDBFile.writeFile(frames.topology, frames.positions[0], file, keepIds=True)

    def _plot(self, ensemble: Ensemble) -> None:
        drawings: dict[str, Any] = {output.ENERGY_PLOT: plots.energy_histogram, output.CONVERGENCE: plots.convergence}
        with self._attempt("plots"):
            if plots.backbone(ensemble):
                drawings[output.RAMACHANDRAN] = plots.ramachandran
        for name, draw in drawings.items():
            with self._attempt("plots"):
                draw(ensemble).figure.savefig(self._folder / name)

    def _list_refusals(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._refused.items():
            by_reason.setdefault(reason, []).append(_words(name))
        if by_reason:
            lines = [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]
            self.texts.append(labelled_lines({"refused": [*lines, _ADVICE]}))

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except FalconError as error:
            if isinstance(error.__cause__, OSError):
                raise
            self._refused.setdefault(name, str(error))


def _words(name: str) -> str:
    return name.replace("_", " ")


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
