"""Long runs of `reference_chain.py`, and how far they have converged. It imports nothing from openmmfalcon.

A run is a case folder that gains a file part-NNNNN.npz every 20 processor seconds. It can be read while it runs,
stopped at any time and extended later.
"""

import itertools
import math
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from case_files import Case
from filelock import FileLock, Timeout
from openmm import unit
from reference import FEWEST_TRANSITIONS, count_transitions, mean_and_error
from reference_chain import LEFT_HANDED, Backbone, Chain
from reference_molecule import State, dihedrals
from scipy import signal

_PART_SECONDS = 20
_ADAPTATIONS = (128, 512, 2048, 8192, 32768)  # frames
_BURN_IN = 0.05
_HELICAL = (-120, 50)  # degrees of ψ
_SPLIT_BLOCKS = 20
_LARGEST_DRIFT = 4  # standard errors


def extend(case: Case, seconds: float, seed: int = 0) -> None:
    """Run until the folder holds `seconds` of processor time, unless another process is already at it."""
    try:
        with FileLock(case.folder / "running.lock", timeout=0):
            _extend(case, seconds, seed)
    except Timeout:
        print(f"{case.folder} is being extended by another process, and is read as it stands")


def _extend(case: Case, seconds: float, seed: int) -> None:
    frames, energies, spent = _read_parts(case)
    if spent >= seconds:
        return
    system, structure = case.load()
    start = frames[-1].astype(float) if frames else structure.getPositions(asNumpy=True).value_in_unit(unit.nanometer)
    chain = Chain(system, structure.topology, start, case.temperature, seed=(len(frames), seed))

    def adapt() -> None:
        chain.adapt(*(np.array(series[len(series) // 4 :]) for series in (frames, energies)))

    if frames:
        adapt()
    while spent < seconds:
        started, first = time.process_time(), len(frames)
        while len(frames) == first or time.process_time() - started < min(_PART_SECONDS, seconds - spent):
            chain.advance()
            frames.append(chain.positions.astype(np.float32))
            energies.append(chain.energy)
            if len(frames) in _ADAPTATIONS:
                adapt()
        took, unfinished = time.process_time() - started, case.folder / "unfinished.npz"
        np.savez(unfinished, frames=frames[first:], energies=energies[first:], seconds=took)
        unfinished.replace(case.folder / f"part-{len(_part_paths(case)):05}.npz")
        spent += took


def _part_paths(case: Case) -> list[Path]:
    return sorted(case.folder.glob("part-*.npz"))


def _read_parts(case: Case) -> tuple[list[np.ndarray], list[float], float]:
    frames, energies, seconds = [], [], 0.0
    for path in _part_paths(case):
        with np.load(path) as part:
            frames += list(part["frames"])
            energies += part["energies"].tolist()
            seconds += float(part["seconds"])
    return frames, energies, seconds


def inefficiency(series: np.ndarray) -> float:
    """How many successive values are worth one independent value, by Geyer's initial positive sequence."""
    deviations = series - series.mean()
    if not deviations.any():
        return len(series)
    covariances = signal.fftconvolve(deviations, deviations[::-1])[len(series) - 1 :]
    pairs = covariances[: len(series) // 2 * 2].reshape(-1, 2).sum(axis=1)
    return max(1.0, 2 * pairs[np.logical_and.accumulate(pairs > 0)].sum() / covariances[0] - 1)


class Average(NamedTuple):
    """`drift` is the second half of the run less the first, in combined standard errors."""

    value: float
    error: float
    drift: float


@dataclass(frozen=True, eq=False)
class Reference:
    """A run without its burn-in: `frames` (n, N, 3) in nm and `energies` (n,) in kJ/mol, which count by `weights`."""

    backbone: Backbone
    frames: np.ndarray
    energies: np.ndarray
    seconds: float

    @classmethod
    def read(cls, case: Case) -> "Reference":
        frames, energies, seconds = _read_parts(case)
        if len(frames) < 2 * _ADAPTATIONS[0]:
            raise SystemExit(f"The run in {case.folder} has only {len(frames)} frames so far. Give it more time.")
        first = int(_BURN_IN * len(frames))
        return cls(Backbone(case.load()[1].topology), np.array(frames[first:]), np.array(energies[first:]), seconds)

    @cached_property
    def angles(self) -> np.ndarray:
        """(n, 2R) degrees, as in `Backbone.quads`."""
        return dihedrals(self.frames, self.backbone.quads)

    @cached_property
    def weights(self) -> np.ndarray:
        """(n,), at most 1. They undo the chain's bias."""
        return np.exp(-self.backbone.log_lift(self.angles))

    def states(self) -> list[State]:
        """Each φ > 0 basin and then each helical range of ψ, numbered by amino acid."""
        torsions = np.flatnonzero(self.backbone.is_proper)
        kinds = (("φ{} > 0", LEFT_HANDED), ("ψ{} helical", _HELICAL))
        return [
            State(name.format(torsion // 2 + 1), tuple(self.backbone.quads[torsion]), degrees)
            for parity, (name, degrees) in enumerate(kinds)
            for torsion in torsions[torsions % 2 == parity]
        ]

    def average(self, values: np.ndarray) -> Average:
        first, second = (self._average(values, rows) for rows in np.array_split(np.arange(len(values)), 2))
        spread = math.hypot(first[1], second[1])
        return Average(*self._average(values, slice(None)), (second[0] - first[0]) / spread if spread else math.nan)

    def _average(self, values: np.ndarray, rows: np.ndarray | slice) -> tuple[float, float]:
        """The error is the larger of those from blocks and from the autocorrelation, by the delta method."""
        weights = self.weights[rows] / self.weights[rows].mean()
        mean = float(np.mean(weights * values[rows]))
        influence = weights * (values[rows] - mean)
        return mean, max(
            mean_and_error(influence)[1], math.sqrt(influence.var() * inefficiency(influence) / len(weights))
        )

    def basin_free_energies(self) -> np.ndarray:
        """(2, residues): the free energy of each residue's φ > 0 basin in kT, and its error."""
        states = self.states()[: len(self.backbone.proper_phi)]
        population, error, _ = np.transpose([self.average(state.holds(self.frames)) for state in states])
        return np.array([np.log((1 - population) / population), error / (population * (1 - population))])

    def pick(self, n: int, random: np.random.Generator, rows: np.ndarray | None = None) -> np.ndarray:
        """`n` distinct, equally weighted frames, as far apart in time as the run or its `rows` allow."""
        rows = np.arange(len(self.frames)) if rows is None else rows
        cumulative = self.weights[rows].cumsum()
        if cumulative[-1] < n:
            raise SystemExit(f"The reference run is too short for {n:,} distinct frames. Give it more time.")
        return rows[cumulative.searchsorted((np.arange(n) + random.random()) * cumulative[-1] / n)]

    def pick_apart(self, n: int, random: np.random.Generator) -> list[np.ndarray]:
        """Two such sets, from disjoint halves of the run that are made of long blocks dealt at random."""
        blocks = np.array_split(np.arange(len(self.frames)), _SPLIT_BLOCKS)
        halves = np.sort(random.permutation(_SPLIT_BLOCKS).reshape(2, -1))
        return [self.pick(n, random, np.concatenate([blocks[block] for block in half])) for half in halves]

    def independent_share(self, rows: np.ndarray) -> float:
        """The share of picked frames that count as independent, for the slowest of the energy and the torsions."""
        radians = np.radians(self.angles[rows][:, self.backbone.is_proper].T)
        return 1 / max(map(inefficiency, [self.energies[rows], *np.cos(radians), *np.sin(radians)]))

    def convergence(self) -> tuple[str, bool]:
        """A Markdown table of the mean energy and of every state, and whether all of them have converged."""
        energy = self.average(self.energies)
        lines = [
            f"{len(self.frames):,} frames after the burn-in, from {self.seconds:,.0f} processor seconds.\n",
            "| quantity | mean | second half less first, in errors | transitions | free energy in kT |",
            "|---|---|---|---|---|",
            "| energy in kJ/mol | {:.2f} ± {:.2f} | {:+.1f} | | |".format(*energy),
        ]
        converged = abs(energy.drift) < _LARGEST_DRIFT
        for state, free_energy in itertools.zip_longest(self.states(), self.basin_free_energies().T.tolist()):
            population, transitions = self.average(state.holds(self.frames)), count_transitions(state, self.frames)
            converged &= abs(population.drift) < _LARGEST_DRIFT and transitions >= FEWEST_TRANSITIONS
            last = "{:.3f} ± {:.3f}".format(*free_energy) if free_energy else ""
            lines.append(
                "| {} | {:.4f} ± {:.4f} | {:+.1f} | {:,} | {} |".format(state.name, *population, transitions, last)
            )
        return "\n".join(lines), converged
