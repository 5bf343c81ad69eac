"""The paper's sweeps and checks, on a flow map that does all of its space's work.

The default model's warp leaves its flow map next to nothing to do, so the internal architecture is studied without it.
Draws are made below `FalconSampler`, which would refuse the poorer settings.
"""

import copy
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from alanines import Peptide
from paper_metrics import Sample, clipped_ess_fraction
from paper_table import reference_sample
from reference_peptide import Reference
from stages import fit_without_warp

from openmmfalcon import Cartesian, FalconSampler
from openmmfalcon.flow.continuous import PATHS, ContinuousFlow
from openmmfalcon.flow.grids import GRID_KINDS, time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.inference.importance import draw
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.weights import effective_count, negative_share, scaled_weights, systematic_resample
from openmmfalcon.training.baselines import fit_continuous, fit_inverse, inverse_error
from openmmfalcon.training.cartesian_fit import Recipe, fit_cartesian

_STEP_COUNTS = (1, 2, 4, 8, 16)
_CYCLE_WEIGHTS = (0.0, 1.0, 10.0, 100.0)
_PAPER_CYCLE_WEIGHT = 10.0
_FIXED_SOLVER_STEPS = 16
_MOST_TRAINING_FRAMES = 100_000
_ROUND_TRIPS = 1000
_COLUMNS = ("true ESS", "clipped ESS", "ln Z error", "negative share", "energy-W2", "torus-W2", "µs a draw")

_run = partial(deque, maxlen=0)


@dataclass
class Study:
    """`teacher` is the default model. `cartesian` holds the paper's model's settings, or is None for the internal one.

    Every map is trained for `iterations`, and every row has `count` draws from the same noise, with `steps` jumps
    unless it says otherwise.
    """

    peptide: Peptide
    teacher: FalconSampler
    reference: Reference
    cartesian: Cartesian | None
    iterations: int
    steps: int
    count: int

    def sweep(self) -> None:
        _print_header("setting", "round trip")
        for steps in _STEP_COUNTS:
            self._print_jumps(f"steps: {steps}", self._usual, self._times(steps))
        for grid in GRID_KINDS:
            self._print_jumps(f"grid: {grid}", self._usual, self._times(self.steps, grid))
        for weight in _CYCLE_WEIGHTS:
            target = self._usual if weight == _PAPER_CYCLE_WEIGHT else self._trained(weight)
            self._print_jumps(f"cycle weight: {weight:g}", target, self._times(self.steps))

    def check(self) -> None:
        flow, times = self._usual.proposal.flow, self._times(self.steps)
        inverse = copy.deepcopy(flow)
        _run(fit_inverse(inverse, flow, times, Recipe(iterations=self.iterations), self._generator()))
        print(
            f"The {self.steps}-step map run backwards misses its noise by {self._miss(flow, flow, times):.2g}, and a "
            f"separately trained inverse by {self._miss(inverse, flow, times):.2g}.\n"
        )
        _print_header("likelihood", "network calls")
        self._print_row("flow map", self._measure(self._usual, times), self.steps)
        for solver, trace in (("dopri5", "exact"), ("dopri5", "hutchinson"), ("midpoint", "exact"), ("euler", "exact")):
            self._print_continuous(f"its velocity: {solver}, {trace} trace", self._usual, solver, trace)
        # The curved path needs a normal base, and on the torus the map's own velocity is the straight path's.
        for path in PATHS if self.cartesian else ():
            target, data, recipe = self._untrained_cartesian()
            _run(fit_continuous(target.proposal.flow, data, recipe, self._generator(), path=path))
            self._print_continuous(f"flow matching alone, {path} path: dopri5", target, "dopri5", "exact")

    @cached_property
    def _usual(self) -> Target:
        return self._trained(_PAPER_CYCLE_WEIGHT)

    def _trained(self, cycle_weight: float) -> Target:
        if self.cartesian:
            target, data, recipe = self._untrained_cartesian()
            _run(
                fit_cartesian(target.proposal.flow, data, replace(recipe, cycle_weight=cycle_weight), self._generator())
            )
        else:
            self.teacher.sample(1)
            target = self.teacher._target()
            target.proposal = copy.deepcopy(target.proposal)
            fit_without_warp(target, self.iterations, cycle_weight)
        return target

    def _untrained_cartesian(self) -> tuple[Target, torch.Tensor, Recipe]:
        sampler = self.peptide.sampler(architecture=self.cartesian, seed=0, cache=False, device=self._device)
        target = sampler._target()
        return target, target.proposal.measure(self._frames), replace(sampler._model.recipe, iterations=self.iterations)

    @cached_property
    def _frames(self) -> np.ndarray:
        """Training data, which must not be the reference frames that the distances are measured to."""
        n = min(_MOST_TRAINING_FRAMES, 100 * self.iterations)
        positions = self.teacher.sample(n).resample(n).positions
        return positions.value_in_unit(positions.unit)

    @cached_property
    def _log_z(self) -> float:
        free_energy = self.teacher.sample(10 * self.count).free_energy().value
        return -free_energy.value_in_unit(free_energy.unit) / self.peptide.kt

    @property
    def _device(self) -> torch.device:
        return self.teacher._model.proposal.times.device

    def _generator(self, seed: int = 0) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(seed)

    def _times(self, steps: int, grid: str | None = None) -> torch.Tensor:
        return time_grid(steps, grid or ("edm" if self.cartesian else "uniform")).to(self._device)

    def _miss(self, inverse: FlowMap, flow: FlowMap, times: torch.Tensor) -> float:
        return inverse_error(inverse, flow, times, _ROUND_TRIPS, self._generator(seed=1))

    def _print_jumps(self, label: str, target: Target, times: torch.Tensor) -> None:
        flow = target.proposal.flow
        self._print_row(label, self._measure(target, times), f"{self._miss(flow, flow, times):.2g}")

    def _print_continuous(self, label: str, target: Target, solver: str, trace: str) -> None:
        proposal = copy.deepcopy(target.proposal)
        proposal.flow = ContinuousFlow(proposal.flow, solver, trace, generator=self._generator())
        cells = self._measure(Target(proposal, target.scorer, target.kt), self._times(_FIXED_SOLVER_STEPS))
        self._print_row(label, cells, proposal.flow.evaluations)

    def _measure(self, target: Target, times: torch.Tensor) -> list[str]:
        """The cells of `_COLUMNS`. The distances can use only the positive weights."""
        started, random = time.process_time(), np.random.default_rng(0)
        draws = draw(target, self.count, times, np.random.SeedSequence(0))
        microseconds = f"{(time.process_time() - started) / self.count * 1e6:,.0f}"
        weights = scaled_weights(draws.log_weights, draws.signs)
        if not weights.sum() > 0:
            return ["0", *["–"] * (len(_COLUMNS) - 2), microseconds]
        frames = reference_sample(self.reference, self.reference.pick(self.count, random), target.kt)
        rows = systematic_resample(weights, self.count, random)
        picked = Sample.of(self.reference.backbone, draws.positions[rows], draws.energies[rows] / target.kt)
        log_z = np.log(weights.mean()) + draws.log_weights.max()
        return [
            f"{effective_count(weights) / self.count:.3f}",
            f"{clipped_ess_fraction(weights):.3f}",
            f"{log_z - self._log_z:+.3f} ± {weights.std() / weights.mean() / self.count**0.5:.3f}",
            f"{negative_share(draws.log_weights, draws.signs):.2g}",
            *(f"{distance:.3f}" for distance in picked.distances(frames)),
            microseconds,
        ]

    @staticmethod
    def _print_row(label: str, cells: list[str], last: object) -> None:
        print(f"| {label} | {' | '.join(cells)} | {last} |", flush=True)


def _print_header(first: str, last: str) -> None:
    print("Each row is one draw. Its ln Z is compared with the default model's, and its time is processor time.\n")
    print(f"| {first} | {' | '.join(_COLUMNS)} | {last} |\n{'|---' * (len(_COLUMNS) + 2)}|")
