"""Free energies along one or two variables, with an error in each bin."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from openmm import unit

from openmmfalcon.analysis.binning import Axis, bin_variable, check_bin_count
from openmmfalcon.analysis.drawing import draw_surface
from openmmfalcon.errors import UnreliableEstimateError
from openmmfalcon.estimate import in_kj_per_mol, with_units

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from openmmfalcon.ensemble import Ensemble


@dataclass(frozen=True, eq=False, repr=False)
class Surface:
    """A free energy on a grid. Arrays have shape (x bins,) or (x bins, y bins), and are NaN in unsupported bins.

    Attributes:
        value: −kT ln(population / size of the bin) in kJ/mol, shifted so that the lowest is zero.
        error: the standard error of −kT ln population. The shift is a convention and adds none, so a difference
            between two bins has both their errors.
        population: each bin's share of the whole ensemble, the part outside the range included.
    """

    value: unit.Quantity
    error: unit.Quantity
    population: np.ndarray
    _axes: tuple[Axis, ...]

    @property
    def edges(self) -> tuple[Any, ...]:
        """The edges of the bins along each variable, in its units."""
        return tuple(with_units(axis.edges, axis.units) for axis in self._axes)

    @property
    def centres(self) -> tuple[Any, ...]:
        """The middles of the bins along each variable, in its units."""
        return tuple(with_units(axis.centres, axis.units) for axis in self._axes)

    @property
    def supported(self) -> np.ndarray:
        """Whether each bin has enough draws for a value."""
        return ~np.isnan(self.population)

    def plot(self, ax: "Axes | None" = None, *, show: str = "value") -> "Axes":
        """A curve with its 95% band, or a map of the `"value"` or the `"error"`. Unsupported bins stay blank."""
        return draw_surface(self._axes, self.value._value, self.error._value, ax, show)

    def __repr__(self) -> str:
        return (
            f"<Surface of {' × '.join(map(str, self.population.shape))} bins; the {self.supported.sum():,} supported "
            f"hold {np.nansum(self.population):.1%} of the weight and span {np.nanmax(self.value._value):.1f} kJ/mol>"
        )


def free_energy_surface(
    ensemble: "Ensemble", x: Any, y: Any = None, *, bins: Any = None, range: Any = None, periodic: Any = False
) -> Surface:
    """See `Ensemble.free_energy_surface`."""
    ensemble._estimator.require_sound_weights()
    if y is None:
        binned = [bin_variable(ensemble, x, "x", bins, range, periodic, dimensions=1)]
    else:
        ranges = range if _is_pair(range) and any(each is None or _is_pair(each) for each in range) else (range, range)
        options = zip((x, y), "xy", _for_each(bins), ranges, _for_each(periodic), strict=True)
        binned = [bin_variable(ensemble, *each, dimensions=2) for each in options]
    axes, indices = zip(*binned, strict=True)
    shape = tuple(map(len, axes))
    count = math.prod(shape)
    check_bin_count(count)
    inside = np.min(indices, axis=0) >= 0
    labels = np.where(inside, np.ravel_multi_index(indices, shape, mode="clip"), count)
    populations, errors = (each.reshape(shape) for each in ensemble._estimator.partition(labels, count))
    if np.isnan(errors).all():
        raise UnreliableEstimateError(
            f"No bin has enough draws for an error bar; {inside.sum():,} draws lie within the range. "
            "Check the range, use fewer bins, or draw more samples."
        )
    populations[np.isnan(errors)] = np.nan
    values = -np.log(populations / reduce(np.multiply.outer, (np.diff(axis.edges) for axis in axes)))
    estimate = in_kj_per_mol(values - np.nanmin(values), errors, ensemble.temperature._value)
    return Surface(estimate.value, estimate.error, populations, axes)


def _for_each(option: Any) -> Any:
    return option if _is_pair(option) else (option, option)


def _is_pair(option: Any) -> bool:
    option = option._value if unit.is_quantity(option) else option
    return len(option) == 2 if isinstance(option, list | tuple) else np.shape(option)[:1] == (2,)
