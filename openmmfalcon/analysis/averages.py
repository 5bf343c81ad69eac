"""Averages of values of any shape, with or without units."""

from typing import TYPE_CHECKING, Any

import numpy as np

from openmmfalcon.errors import FalconError
from openmmfalcon.estimate import Estimate, split_units, with_units

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble


def average(ensemble: "Ensemble", values: Any) -> Estimate:
    """See `Ensemble.average`."""
    array, units = split_units(values)
    if array.dtype.kind not in "biuf":
        raise FalconError(f"average needs real numbers or booleans, not values of type {array.dtype}.")
    if array.shape[:1] != (len(ensemble),):
        raise FalconError(f"average needs one row for each draw, shape ({len(ensemble)}, ...), but got {array.shape}.")
    value, error = np.empty(array.shape[1:]), np.empty(array.shape[1:])
    for index in np.ndindex(value.shape):
        name = f"values[:, {', '.join(map(str, index))}]" if index else "the values"
        value[index], error[index] = ensemble._estimator.average(array[:, *index], name)
    results = (value, error) if value.ndim else (float(value), float(error))
    return Estimate(*(with_units(result, units) for result in results))
