"""Plots of an ensemble. Each draws on `ax`, or else on a new figure that pyplot does not know, and returns the Axes."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from openmm import unit

from openmmfalcon.analysis import drawing
from openmmfalcon.analysis.structure import Structure, dihedrals
from openmmfalcon.analysis.surface import free_energy_surface
from openmmfalcon.ensemble import Ensemble
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.estimate import Estimate, split_units, thermal_energy
from openmmfalcon.inference.support import FEWEST_FAMILIES
from openmmfalcon.molecule.options import Dihedral

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["backbone", "convergence", "energy_histogram", "ramachandran"]

_MOST_COLUMNS = 3
_CONVERGENCE_POINTS = 20
_FEWEST_CONVERGENCE_DRAWS = 100


def backbone(ensemble: Ensemble) -> dict[str, tuple[Dihedral, Dihedral]]:
    """The atoms of φ and ψ for each residue that has both, found from the bonds alone."""
    return Structure(ensemble).backbone()


def ramachandran(
    ensemble: Ensemble, residue: str | None = None, *, bins: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """The free energy over φ and ψ of a residue, such as "ALA2".

    By default each residue gets a panel, on one colour scale, and the first panel is returned.
    """
    found = backbone(ensemble)
    if not found:
        raise FalconError("No residue of this molecule has both φ and ψ. Plot other torsions with free_energy_surface.")
    names = list(found) if residue is None else [residue]
    if names[0] not in list(found) or (ax is not None and len(names) > 1):
        raise FalconError(f"Name one residue to plot: {', '.join(map(repr, found))}.")
    rows = np.arange(len(ensemble))
    surfaces = []
    for name in names:
        # Draws of weight zero may have any positions.
        with np.errstate(all="ignore"):
            phi, psi = (dihedrals(ensemble._draws.positions, rows, atoms) for atoms in found[name])
        surfaces.append(free_energy_surface(ensemble, phi, psi, bins=bins, periodic=True))
    panels = [ax] if ax is not None else _panels(len(names))
    highest = max(np.nanmax(surface.value._value) for surface in surfaces)
    for panel, name, surface in zip(panels, names, surfaces, strict=True):
        mesh = drawing.draw_map(panel, surface._axes, surface.value._value, highest, "φψ")
        panel.set_title(name, **drawing.PLAIN)
    panels[0].figure.colorbar(mesh, ax=panels, label=drawing.FREE_ENERGY)
    return panels[0]


def energy_histogram(ensemble: Ensemble, *, bins: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """The density of the potential energy: as the draws came, and reweighted, with its 95% band."""
    surface = free_energy_surface(ensemble, ensemble.potential_energies, bins=bins)
    (axis,), energies = surface._axes, ensemble._draws.energies
    low, high, width = axis.edges[0], axis.edges[-1], axis.edges[1] - axis.edges[0]
    density = surface.population / width
    # Clashes reach any height, so the plot widens by no more than the reweighted range at each end.
    wanted = np.quantile(energies[np.isfinite(energies)], [0.001, 0.995])
    below, above = np.clip(np.ceil([(low - wanted[0]) / width, (wanted[1] - high) / width]), 0, len(axis))
    edges = low + width * np.arange(-below, len(axis) + above + 1)
    shares = np.histogram(energies, edges)[0] / len(energies)
    # After SMC or resampling, the rows are no longer what the model proposed.
    label = "proposal" if ensemble._draws.families is None else "unweighted"
    if shares.sum() < 0.99:
        label += f" ({1 - shares.sum():.0%} off the scale)"
    ax = drawing.axes_for_curves(ax)
    ax.stairs(shares / width, edges, fill=True, color="0.8", label=label)
    error = density * (surface.error / thermal_energy(ensemble.temperature._value))
    drawing.draw_band(ax, axis.centres, density, error, label="reweighted")
    ax.set(xlabel="Potential energy (kJ/mol)", ylabel="Density (mol/kJ)", xlim=(edges[0], edges[-1]))
    ax.set_ylim(0, 1.25 * max(np.nanmax(density), shares.max() / width))
    ax.legend(frameon=False, loc="upper right")
    return ax


def convergence(
    ensemble: Ensemble,
    estimate: Callable[[Ensemble], Estimate] | Any = None,
    *,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """An estimate from the first draws against their number, with its 95% band. An SMC population is never split.

    `estimate` is a function from an Ensemble to an Estimate, or (n,) values to average; the default is the free energy.
    Sizes at which it is refused are left out.
    """
    if ensemble._contents.parent:
        raise FalconError("A resampled ensemble holds copies, in no order. Plot the convergence of its parent.")
    if estimate is None:
        estimate, label = Ensemble.free_energy, label or "Free energy"
    final = estimate(ensemble) if callable(estimate) else ensemble.average(estimate)
    if not isinstance(final, Estimate) or split_units(final.value)[0].size != 1:
        raise FalconError("convergence plots one number: give (n,) values, or a function that returns one Estimate.")
    units = split_units(final.value)[1]
    families = ensemble._draws.family_indices()
    total = int(families.max()) + 1
    fewest = min(max(FEWEST_FAMILIES, math.ceil(total * _FEWEST_CONVERGENCE_DRAWS / len(ensemble))), total)
    points = []
    for count in np.unique(np.geomspace(fewest, total, _CONVERGENCE_POINTS).round())[:-1]:
        rows = np.flatnonzero(families < count)
        part, found = ensemble._subset(rows), Estimate(math.nan, math.nan)
        with suppress(UnreliableEstimateError):
            found = estimate(part) if callable(estimate) else part.average(split_units(estimate)[0][rows])
        points.append((len(rows), _number(found.value, units), _number(found.error, units)))
    points.append((len(ensemble), _number(final.value, units), _number(final.error, units)))
    draws, values, errors = np.array(points).T
    ax = drawing.axes_for_curves(ax)
    ax.axhline(values[-1], color="0.5", linewidth=0.8, linestyle="--")
    drawing.draw_band(ax, draws, values, errors, marker="o", markersize=3)
    ax.set(xscale="log", xlabel="Draws")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set_ylabel(drawing.labelled(label or "Estimate", units), **drawing.PLAIN)
    return ax


def _panels(count: int) -> list["Axes"]:
    rows = math.ceil(count / _MOST_COLUMNS)
    columns = math.ceil(count / rows)
    side = 3.8 if count == 1 else 3.0
    panels = drawing.new_axes(side * columns + 0.8, side * rows, rows, columns)
    for n, panel in enumerate(panels):
        panel.xaxis.label.set_visible(n + columns >= count)
        panel.yaxis.label.set_visible(n % columns == 0)
    for spare in panels[count:]:
        spare.remove()
    return panels[:count]


def _number(value: Any, units: unit.Unit | None) -> float:
    return float(np.asarray(value.value_in_unit(units) if unit.is_quantity(value) else value).item())
