"""One variable of a surface: its units, period and bins, with defaults that follow the weighted draws."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from openmm import unit

from openmmfalcon import arguments
from openmmfalcon.errors import FalconError
from openmmfalcon.estimate import split_units

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble

_MOST_BINS = 4_000_000
_BINS_FOR_ONE_DRAW = {1: 1.6, 2: 2.5}
_MOST_DEFAULT_BINS = {1: 120, 2: 72}
# These divide a turn into round numbers of degrees, with an edge at zero.
_PERIODIC_COUNTS = (6, 8, 12, 18, 24, 36, 40, 48, 60, 72, 90, 120)
# A default range leaves out so many draws at each end, too few for a bin, and all below this share of the mean weight.
_LEFT_OUT, _LIGHTEST = 5, 1e-3
# Lets 3.1416 pass for π.
_SLACK = 1.001


@dataclass(frozen=True, eq=False)
class Axis:
    """Bins along a variable, in its own `units`, which are None for bare numbers."""

    edges: np.ndarray
    units: unit.Unit | None
    period: float | None

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def centres(self) -> np.ndarray:
        return (self.edges[:-1] + self.edges[1:]) / 2

    def locate(self, values: np.ndarray) -> np.ndarray:
        """Each value's bin, or −1 outside. The last edge belongs to the last bin."""
        if self.period is not None:
            values = self.edges[0] + (values - self.edges[0]) % self.period
        low, high = self.edges[0], self.edges[-1]
        # A search is slow, so it is left for the values that are not where even bins would put them.
        bins = np.minimum((values.clip(low, high) - low) / (high - low) * len(self), len(self) - 1).astype(np.intp)
        missed = np.flatnonzero((values < self.edges[:-1][bins]) | (values >= self.edges[1:][bins]))
        bins[missed] = np.searchsorted(self.edges[:-1], values[missed], side="right") - 1
        bins[values > high] = -1
        return bins


def bin_variable(
    ensemble: "Ensemble", variable: Any, name: str, bins: Any, limits: Any, periodic: Any, dimensions: int
) -> tuple[Axis, np.ndarray]:
    """The axis for a variable, and each draw's bin on it, or −1."""
    array, units = split_units(variable)
    if array.dtype.kind not in "biuf" or array.shape not in ((len(ensemble),), (len(ensemble), 1)):
        raise FalconError(
            f"{name} must be one real number for each draw, shape ({len(ensemble)},), "
            f"but it has type {array.dtype} and shape {array.shape}."
        )
    values = ensemble._estimator.finite_values(array.ravel(), name)
    period = _period(periodic, values, units, name)
    if isinstance(bins, list | tuple | range | unit.Quantity) or np.ndim(bins):
        if limits is not None:
            raise FalconError(f"The edges of {name} fix its range. Give edges or a range, not both.")
        edges = _ascending(bins, units, f"The edges of {name}")
    else:
        edges = _even_edges(ensemble, values, bins, limits, period, units, name, dimensions)
    if period is not None and edges[-1] - edges[0] > _SLACK * period:
        raise FalconError(f"The bins of {name} span {edges[-1] - edges[0]:g}, more than its period of {period:g}.")
    axis = Axis(edges, units, period)
    return axis, axis.locate(values)


def check_bin_count(count: int) -> None:
    if count > _MOST_BINS:
        raise FalconError(f"{count:,} bins are more than the limit of {_MOST_BINS:,}. Use fewer.")


def _even_edges(
    ensemble: "Ensemble",
    values: np.ndarray,
    bins: Any,
    limits: Any,
    period: float | None,
    units: unit.Unit | None,
    name: str,
    dimensions: int,
) -> np.ndarray:
    if limits is not None:
        ends = _ascending(limits, units, f"The range of {name}")
        if len(ends) != 2:
            raise FalconError(f"The range of {name} must be (low, high), not {limits!r}.")
        low, high = ends
    elif period is not None:
        low = 0.0 if values.min() >= 0 and values.max() > _SLACK * period / 2 else -period / 2
        high = low + period
    else:
        low, high = _occupied_range(ensemble, values)
    if bins is not None:
        count = arguments.whole_number(bins, f"The number of bins of {name}")
        check_bin_count(count)
    elif period is None and math.ceil(low) <= high and (values == values.round()).all():
        # Bins that held unequal numbers of whole values would show ripples that are not there.
        width = math.ceil((high - low + 1) / _MOST_DEFAULT_BINS[dimensions])
        return np.arange(math.ceil(low) - 0.5, math.floor(high) + 0.5 + width, width)
    else:
        # The width that balances noise against blurring falls with this power of the number of draws.
        count = min(
            max(round(_BINS_FOR_ONE_DRAW[dimensions] * ensemble.ess ** (1 / (2 + dimensions))), 6),
            _MOST_DEFAULT_BINS[dimensions],
        )
        count = count if period is None else max(nice for nice in _PERIODIC_COUNTS if nice <= count)
    if low == high:
        raise FalconError(f"{name} is {low:g} in all but a few draws, so it has no range to divide into bins.")
    return np.linspace(low, high, count + 1)


def _occupied_range(ensemble: "Ensemble", values: np.ndarray) -> tuple[float, float]:
    """The extremes will not do, since a clash has any energy at all; nor will quantiles by weight, which would cut
    off a rare region that many light draws support.
    """
    values = values[abs(ensemble.weights) > _LIGHTEST / len(values)]
    left_out = min(_LEFT_OUT, len(values) // 100)
    ends = [left_out, len(values) - 1 - left_out]
    low, high = np.partition(values, ends)[ends]
    return float(low), float(high)


def _period(periodic: Any, values: np.ndarray, units: unit.Unit | None, name: str) -> float | None:
    if periodic is None or (isinstance(periodic, bool | np.bool_) and not periodic):
        return None
    if not isinstance(periodic, bool | np.bool_):
        period = _in_units(periodic, units, f"The period of {name}")
        if period.ndim or not 0 < period < math.inf:
            raise FalconError(f"periodic must be True, False or a positive period, not {periodic!r}.")
        return float(period)
    if units is not None and not units.is_compatible(unit.radian):
        raise FalconError(f"{name} is in {units}, not an angle. Give its period: periodic=<Quantity>.")
    if units is None and abs(values).max() > _SLACK * math.tau:
        raise FalconError(
            f"{name} reaches {abs(values).max():.3g}, but bare angles are in radians. For degrees pass periodic=360, "
            f"and for unwrapped radians periodic=2 * math.pi."
        )
    return float(_in_units(360 * unit.degree, units, name))


def _ascending(given: Any, units: unit.Unit | None, name: str) -> np.ndarray:
    numbers = _in_units(given, units, name)
    if numbers.ndim != 1 or len(numbers) < 2 or not np.isfinite(numbers).all() or (np.diff(numbers) <= 0).any():
        raise FalconError(f"{name} must be finite numbers in ascending order, not {given!r}.")
    return numbers


def _in_units(given: Any, units: unit.Unit | None, name: str) -> np.ndarray:
    """`given` as numbers in a variable's units. A bare variable is in OpenMM's."""
    try:
        numbers, own = split_units(given)
        numbers = numbers.astype(np.float64, casting="same_kind")
    except (FalconError, TypeError) as error:
        raise FalconError(f"{name} must be numbers or a Quantity, not {given!r}.") from error
    if own is None:
        if units is not None and not math.isclose((1.0 * units).value_in_unit_system(unit.md_unit_system), 1):
            raise FalconError(f"{name} could be in {units} or in OpenMM's units. Give it as a Quantity.")
        return numbers
    if units is None:
        return numbers * (1.0 * own).value_in_unit_system(unit.md_unit_system)
    if not own.is_compatible(units):
        raise FalconError(f"{name} is in {own}, but the variable is in {units}.")
    return numbers * own.conversion_factor_to(units)
