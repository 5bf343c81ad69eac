"""What the plots share. Figures are made without pyplot, which would pick a back end and keep every figure open."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from openmm import unit

from openmmfalcon import arguments
from openmmfalcon.analysis.binning import Axis
from openmmfalcon.errors import FalconError
from openmmfalcon.inference.support import Z95

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FREE_ENERGY = "Free energy (kJ/mol)"
# Names from the user's files must not be read as formulas.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_axes(width: float = 4.8, height: float = 3.4, rows: int = 1, columns: int = 1) -> list["Axes"]:
    """The panels of a new figure, whose size is in inches."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=200, layout="compressed")
    return list(figure.subplots(rows, columns, squeeze=False).flat)


def axes_for_curves(ax: "Axes | None") -> "Axes":
    """The user's axes as they are, or new ones with an open frame."""
    if ax is None:
        (ax,) = new_axes()
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def draw_band(ax: "Axes", x: np.ndarray, value: np.ndarray, error: np.ndarray, **style: Any) -> None:
    """A curve in the axes' next colour, and its 95% interval. NaN leaves a gap."""
    (line,) = ax.plot(x, value, linewidth=1.4, **style)
    ax.fill_between(x, value - Z95 * error, value + Z95 * error, color=line.get_color(), alpha=0.25, linewidth=0)
    # A point with a gap on each side has neither line nor band.
    known = np.pad(~np.isnan(value), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    if alone.any():
        ax.errorbar(x[alone], value[alone], Z95 * error[alone], fmt=".", color=line.get_color(), linewidth=1)


def labelled(name: str, units: unit.Unit | None) -> str:
    if units is None:
        return name
    symbols = {unit.degree: "°", unit.angstrom: "Å"}
    return f"{name} ({symbols.get(units) or units.get_symbol()})"


def draw_surface(axes: tuple[Axis, ...], value: np.ndarray, error: np.ndarray, ax: "Axes | None", show: str) -> "Axes":
    arguments.check_choice(show, "show", ("value", "error"))
    if len(axes) == 2:
        ax = new_axes(4.8, 3.9)[0] if ax is None else ax
        mesh = draw_map(ax, axes, value if show == "value" else error)
        ax.figure.colorbar(mesh, ax=ax, label=FREE_ENERGY if show == "value" else "Standard error (kJ/mol)")
        return ax
    if show == "error":
        raise FalconError('A curve shows its errors as a band. show="error" is for surfaces of two variables.')
    ax, axis = axes_for_curves(ax), _for_display(axes[0])
    draw_band(ax, axis.centres, value, error)
    _mark(ax.xaxis, axis, "x")
    if axis.period is not None:
        ax.set_xlim(axis.edges[0], axis.edges[-1])
    ax.set_ylabel(FREE_ENERGY)
    return ax


def draw_map(
    ax: "Axes", axes: tuple[Axis, ...], values: np.ndarray, highest: float | None = None, names: str = "xy"
) -> Any:
    """Colour the bins, and return the mesh."""
    x, y = map(_for_display, axes)
    # Rasterising keeps seams between the bins out of a PDF.
    mesh = ax.pcolormesh(x.edges, y.edges, values.T, cmap="viridis", vmin=0, vmax=highest, rasterized=True)
    _mark(ax.xaxis, x, names[0])
    _mark(ax.yaxis, y, names[1])
    if x.period is not None and x.period == y.period:
        ax.set_aspect("equal")
    return mesh


def _for_display(axis: Axis) -> Axis:
    """An angle in radians is shown in degrees."""
    is_turn = axis.units is None and axis.period is not None and math.isclose(axis.period, math.tau)
    if is_turn or axis.units == unit.radian:
        return Axis(np.degrees(axis.edges), unit.degree, axis.period and round(math.degrees(axis.period), 9))
    return axis


def _mark(scale: Any, axis: Axis, name: str) -> None:
    from matplotlib.ticker import MultipleLocator

    scale.set_label_text(labelled(name, axis.units), **PLAIN)
    if axis.period == 360 and axis.edges[-1] - axis.edges[0] > 180:
        scale.set_major_locator(MultipleLocator(90))
        scale.set_minor_locator(MultipleLocator(30))
