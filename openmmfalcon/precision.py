"""Drawing until an estimate is as precise as the user asked."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from openmm import unit

from openmmfalcon.ensemble import Ensemble
from openmmfalcon.errors import FalconError, HeavyTailError, UnreliableEstimateError
from openmmfalcon.estimate import Estimate

_FIRST_DRAWS = 20_000
# Aiming past the goal keeps the stop from favouring ensembles whose error came out small by chance.
_MARGIN = 1.3
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 8.0
_MOST_WITH_A_TAIL, _COST_OF_SMC = 200_000, 20


def sample_until(
    sample: Callable[[int], Ensemble],
    estimate: Callable[[Ensemble], Estimate],
    error: Any,
    max_draws: int,
    refined: Callable[[int], Ensemble] | None = None,
) -> Ensemble:
    """Merge results of `sample` until every error of `estimate` is at most `error`.

    If a heavy tail outlasts many plain draws, it starts over with `refined` ones, for about as long as `max_draws`
    plain ones would take.
    """
    goal = np.asarray(error._value if unit.is_quantity(error) else error)
    if goal.dtype.kind not in "iuf" or not goal.size or not (goal > 0).all():
        raise FalconError(f"error must be a positive number or Quantity, not {error!r}.")
    if not callable(estimate):
        raise FalconError("estimate must be a function that takes an Ensemble and returns an Estimate.")
    ensemble = sample(min(_FIRST_DRAWS, max_draws))
    while True:
        try:
            excess = _excess(estimate(ensemble), error)
            if excess <= 1:
                return ensemble
            growth = min(max(_MARGIN * excess**2, _LEAST_GROWTH), _MOST_GROWTH)
            shortfall = f"the error is {excess:.2g} times the goal, which needs about {len(ensemble) * excess**2:.1g}."
            # Once the error is well measured, a goal far out of reach need not wait for the limit.
            hopeless = len(ensemble) > _FIRST_DRAWS and len(ensemble) * excess**2 > 10 * max_draws
        except UnreliableEstimateError as refusal:
            persists = isinstance(refusal, HeavyTailError) and len(ensemble) >= min(_MOST_WITH_A_TAIL, max_draws)
            if refined and persists and not ensemble.diagnostics.refined:
                return sample_until(
                    refined, estimate, error, max(max_draws // _COST_OF_SMC, min(max_draws, _FIRST_DRAWS))
                )
            growth, shortfall, hopeless = _MOST_GROWTH / 2, f"the estimate is still refused. {refusal}", False
        if hopeless or len(ensemble) >= max_draws:
            raise UnreliableEstimateError(
                f"The goal cannot be met within max_draws. After {len(ensemble):,} draws"
                f"{' with SMC' * ensemble.diagnostics.refined}, {shortfall}"
            )
        ensemble = Ensemble.merge([ensemble, sample(min(math.ceil(growth * len(ensemble)), max_draws) - len(ensemble))])


def _excess(found: Estimate, goal: Any) -> float:
    """The largest ratio of an error to its goal. A bare goal is in OpenMM's units."""
    if not isinstance(found, Estimate):
        raise FalconError(f"estimate must return an Estimate, not {type(found).__name__}.")
    error = found.error
    if unit.is_quantity(goal):
        if not (unit.is_quantity(error) and error.unit.is_compatible(goal.unit)):
            raise FalconError(f"The goal is in {goal.unit}, which does not fit the estimate {found}.")
        error, goal = error.value_in_unit(goal.unit), goal._value
    elif unit.is_quantity(error):
        error = error.value_in_unit_system(unit.md_unit_system)
    try:
        excess = float(np.max(np.asarray(error) / goal))
    except ValueError:
        raise FalconError(f"The goal has the shape {np.shape(goal)}, and the estimate {np.shape(error)}.") from None
    if not math.isfinite(excess):
        raise UnreliableEstimateError("It has no error bar.")
    return excess
