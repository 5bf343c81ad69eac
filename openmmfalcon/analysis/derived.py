"""Functions of several averages, with errors by the delta method.

To first order the error of g(m₁, …, m_K) is that of the average of Σ ∂g/∂mₖ · fₖ. That sum is formed draw by draw and
judged like any other variable, so correlations, families and heavy tails need no rules of their own.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from openmm import unit

from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.estimate import Estimate, split_units, with_units

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble

_STEP = 0.01  # Of each average's error.
_PROBES = 64
# The part of a function that is neither linear nor quadratic across the errors, as a share of the part that is.
_LARGEST_ROUGHNESS = 0.5


def derive(ensemble: "Ensemble", function: Callable[..., Any], *values: Any) -> Estimate:
    """`function` of the averages of `values`. Each has shape (n, ...), and the function gets means of shape (...)."""
    if not callable(function) or not values:
        raise FalconError(
            "derive needs a function and then the values whose averages it takes, as in "
            "derive(lambda mean: mean ** (-1 / 6), r**-6)."
        )
    averages = [ensemble.average(each) for each in values]
    flat = _FlatFunction(function, [average.value for average in averages])
    errors = np.concatenate([split_units(average.error)[0].ravel() for average in averages])
    arrays = [split_units(each)[0] for each in values]
    columns = [column for array in arrays for column in array.reshape(len(array), -1).T]
    estimator = ensemble._estimator
    varying = {k: found for k, found in enumerate(map(estimator.deviations, columns)) if found is not None}
    bounded = [k for k in range(len(columns)) if k not in varying]

    covariance = np.diag(errors**2)
    if varying:
        covariance[np.ix_(list(varying), list(varying))] = estimator.covariance(list(varying.values()))
    masks = [k for k in varying if columns[k].dtype == bool]
    steps = np.diag(_STEP * errors)
    gradient = (flat.shifted(steps) - flat.shifted(-steps)) / (2 * _STEP * errors[:, None])
    error = _curvature_error(flat, gradient, covariance)
    for output, slopes in enumerate(gradient.T):
        deviations = np.asarray(sum(slopes[k] * varying[k] for k in varying if slopes[k]))
        linear = estimator.error_of(deviations, "the derived quantity") if deviations.any() else 0.0
        # Masks that differ in next to no draws leave no variance to see.
        unseen = abs(slopes[masks]).max() * estimator.unvisited_error if len(masks) > 1 else 0.0
        error[output] = np.linalg.norm([error[output], linear, unseen, *(slopes * errors)[bounded]])
    return Estimate(flat.restore(flat.centre), flat.restore(error))


class _FlatFunction:
    """The user's function, from one vector of K means to one of M results, with shapes and units kept aside."""

    def __init__(self, function: Callable[..., Any], means: list[Any]) -> None:
        self._function = function
        self._arguments = [split_units(mean) for mean in means]
        self._means = np.concatenate([array.ravel() for array, _ in self._arguments])
        result, self._units = self._call(self._means)
        if result.dtype.kind not in "iuf":
            raise FalconError("The function must return a real number, an array or a Quantity, with one unit for all.")
        if not np.isfinite(result).all():
            raise FalconError(f"The function gives NaN or infinity at the averages, which are {means}.")
        self._shape = result.shape
        self.centre = result.astype(np.float64).ravel()

    def shifted(self, shifts: np.ndarray) -> np.ndarray:
        """(S, M): the change in the results under each of the (S, K) shifts of the means."""
        try:
            results = np.array([self._call(self._means + shift)[0].ravel() for shift in shifts])
        except (ValueError, ArithmeticError) as error:
            raise _too_rough("is not defined") from error
        if np.iscomplexobj(results) or not np.isfinite(results).all():
            raise _too_rough("is not defined")
        return results - self.centre

    def restore(self, results: np.ndarray) -> Any:
        return with_units(results.reshape(self._shape) if self._shape else float(results[0]), self._units)

    def _call(self, means: np.ndarray) -> tuple[np.ndarray, unit.Unit | None]:
        # A copy, since the function may work in place.
        parts = np.split(means.copy(), np.cumsum([array.size for array, _ in self._arguments])[:-1])
        pairs = zip(parts, self._arguments, strict=True)
        with np.errstate(all="ignore"):
            arguments = [with_units(part.reshape(array.shape)[()], units) for part, (array, units) in pairs]
            return split_units(self._function(*arguments))


def _curvature_error(flat: _FlatFunction, gradient: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """(M,): what the first order misses, which is everything where the gradient vanishes, as for ⟨x⟩² near zero.

    It is the root mean square of the remainder at fixed points that scatter as the averages do.
    """
    scales = np.sqrt(np.diag(covariance))
    variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
    normal = np.random.default_rng(0).standard_normal((_PROBES, len(scales)))
    shifts = (normal * np.sqrt(np.maximum(variances, 0))) @ axes.T * scales
    up, down, linear = flat.shifted(shifts), flat.shifted(-shifts), shifts @ gradient
    first, even, odd = (np.sqrt((x**2).mean(0)) for x in (linear, (up + down) / 2, (up - down) / 2 - linear))
    # Where terms cancel exactly, all three are rounding.
    rounding = 1e-6 * (scales @ abs(gradient)) + 1e-12 * abs(flat.centre)
    if (odd > _LARGEST_ROUGHNESS * np.hypot(first, even) + rounding).any():
        raise _too_rough("has a pole, a kink or a step")
    return np.hypot(even, odd)


def _too_rough(flaw: str) -> UnreliableEstimateError:
    return UnreliableEstimateError(
        f"The function {flaw} within a few errors of the averages, so it has no error bar. "
        "Draw more samples, or estimate a smoother quantity, such as a difference in place of a ratio."
    )
