"""The race's results, as Markdown.

A rival's error is the scatter of its repeats, as a root mean square over the states, and is extrapolated as 1/√t.
FalconSampler's time is measured: it stops once its own error bar on every state meets the goal. If its repeats scatter
by more than the goal on any state, the time that sampling would need to make up for that is added. The time of a
repeat that it refuses is shared among those that it answers.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rival_problem import Problem
from tables import print_table

_WIDEST_SCATTER = 1.0  # kT; beyond it a run has seen so few transitions that 1/√t would overstate its time


class Entry(NamedTuple):
    """One method on one problem: `values` (repeats, states) in kT, and the repeats' means of everything else."""

    values: np.ndarray
    seconds: float
    training: float
    rate: float

    @classmethod
    def of(cls, repeats: Sequence[Mapping[str, np.ndarray]], goal: int | None = None) -> "Entry":
        """FalconSampler's repeats hold a result for each goal."""
        values, seconds = (np.array([each[key] for each in repeats]) for key in ("values", "seconds"))
        if goal is not None:
            values, seconds = values[:, goal], seconds[:, goal]
        training, rate = (np.nanmean([each.get(key, 0.0) for each in repeats]) for key in ("training", "rate"))
        return cls(values, seconds.mean(), training, rate)

    @property
    def failures(self) -> int:
        return len(self.values) - len(self.answers)

    @property
    def answers(self) -> np.ndarray:
        return self.values[np.isfinite(self.values).all(1)]

    @property
    def variances(self) -> np.ndarray:
        return self.answers.var(0, ddof=1) if len(self.answers) > 1 else np.zeros(self.values.shape[1])

    def describe(self, ours: "Entry") -> str:
        size = f"{len(self.values)} × {self.training + self.seconds:.0f} s"
        if self.failures:
            return f"{size}: no answer in {self.failures}"
        text = f"{size}: ± {np.sqrt(self.variances.mean()):.2g}"
        if self is not ours:
            error = np.sqrt(self.variances.mean() / len(self.values) + ours.variances.mean() / len(ours.values))
            text += f", z {np.max(abs(self.values.mean(0) - ours.answers.mean(0))) / error:.1f}"
        return text + (f", {_rounded(self.rate)}/s" if self.rate else "")


def print_results(folder: Path, problems: Mapping[str, Problem], methods: Sequence[str]) -> None:
    """Seconds to each goal and ratios to the first method's; then repeats, scatter, agreement and effective draws."""
    races, details = [], []
    for name, problem in problems.items():
        own, *others = ([dict(np.load(path)) for path in folder.glob(f"{name}.{each}.*[0-9].npz")] for each in methods)
        if len(own) < 2:
            continue
        rivals = [Entry.of(repeats) if len(repeats) > 1 else None for repeats in others]
        for index, goal in enumerate(problem.goals):
            ours = Entry.of(own, index)
            seconds = ours.training + ours.seconds * np.maximum(1, ours.variances.max() / goal**2)
            seconds *= np.divide(len(ours.values), len(ours.answers))
            cell = _rounded(seconds) + (f", {ours.failures} of {len(own)} refused" if ours.failures else "")
            races.append([name, problem.states[0].name, f"{goal}", cell, *(_race(r, goal, seconds) for r in rivals)])
        answer = ", ".join(f"{value:.2f}" for value in ours.answers.mean(0))
        details.append([name, answer, *(entry.describe(ours) if entry else "not run" for entry in (ours, *rivals))])
    columns = [method.replace("_", " ") for method in methods]
    print_table(["molecule", "state", "kT", *columns], races)
    print_table(["molecule", "ΔF in kT", *columns], details)


def _race(rival: Entry | None, goal: float, ours: float) -> str:
    if rival is None or rival.failures:
        return "no answer" if rival else "not run"
    if rival.variances.mean() > _WIDEST_SCATTER**2:
        return "far from converged"
    seconds = rival.training + rival.seconds * rival.variances.mean() / goal**2
    return _rounded(seconds) + (f" ({_rounded(seconds / ours)}×)" if np.isfinite(ours) else "")


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"
