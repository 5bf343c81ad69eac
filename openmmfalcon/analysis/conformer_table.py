"""Conformer states as the user sees them: records, a printed table and plain rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from openmm import app, unit

from openmmfalcon.estimate import Estimate

if TYPE_CHECKING:
    import mdtraj

_MOST_PRINTED = 30


@dataclass(frozen=True, eq=False)
class Conformer:
    """One state, with its symmetry-equivalent copies merged.

    Attributes:
        population: that of all the copies together.
        free_energy: in kJ/mol, above the most populated state.
        geometry: for one of the copies, each torsion in degrees at its peak, and each ring's shape as text.
        copies: how many choices of wells were merged.
        mirror_pair: whether the copies include both a left- and a right-handed form.
        draw: the ensemble's row for a representative structure, which is near that peak.
        positions: (N, 3), that structure.
    """

    population: Estimate
    free_energy: Estimate
    geometry: dict[str, float | str]
    copies: int
    mirror_pair: bool
    draw: int
    positions: unit.Quantity


@dataclass(frozen=True, eq=False, repr=False)
class ConformerTable:
    """A sequence of `Conformer`, most populated first.

    Attributes:
        pooled: the population of all states that have too few draws for a row. Its error is NaN if unsupported.
        labels: (n,) each draw's state, or −1 if it is pooled or has weight zero. `labels == k` is a mask for state k.
        atoms: the particle indices of each torsion and ring in `Conformer.geometry`.
    """

    states: tuple[Conformer, ...]
    pooled: Estimate
    labels: np.ndarray
    atoms: dict[str, tuple[int, ...]]
    _topology: app.Topology

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: int) -> Conformer:
        return self.states[index]

    def __iter__(self) -> Iterator[Conformer]:
        return iter(self.states)

    def rows(self) -> list[dict[str, Any]]:
        """Flat dictionaries with equal keys, for JSON, CSV or a DataFrame. The last is "pooled"; None marks a gap."""
        rows: list[dict[str, Any]] = [
            {
                "state": number,
                "population": state.population.value,
                "population_error": state.population.error,
                "free_energy_kj_per_mol": state.free_energy.value._value,
                "free_energy_error_kj_per_mol": state.free_energy.error._value,
                "copies": state.copies,
                "mirror_pair": state.mirror_pair,
                "draw": state.draw,
                **state.geometry,
            }
            for number, state in enumerate(self)
        ]
        error = None if math.isnan(self.pooled.error) else self.pooled.error
        pooled = {"state": "pooled", "population": self.pooled.value, "population_error": error}
        return [*rows, dict.fromkeys(rows[0]) | pooled]

    def to_mdtraj(self) -> "mdtraj.Trajectory":
        """The representative structures, one frame for each state."""
        import mdtraj

        frames = np.array([state.positions._value for state in self])
        return mdtraj.Trajectory(frames, mdtraj.Topology.from_openmm(self._topology))

    def __repr__(self) -> str:
        table = [["state", "population", "F (kJ/mol)", "copies", *self.atoms]]
        for number, state in enumerate(self.states[:_MOST_PRINTED]):
            free_energy = Estimate(state.free_energy.value._value, state.free_energy.error._value) if number else 0
            shapes = [each if isinstance(each, str) else f"{round(each)}°" for each in state.geometry.values()]
            copies = f"{state.copies}{'*' * state.mirror_pair}"
            table.append([str(number), str(state.population), str(free_energy), copies, *shapes])
        if rest := self.states[_MOST_PRINTED:]:
            table.append([f"{len(rest):,} more", f"{sum(state.population.value for state in rest):.2g}"])
        table.append(
            ["pooled", f"about {self.pooled.value:.2g}" if math.isnan(self.pooled.error) else str(self.pooled)]
        )
        widths = [max(len(row[n]) for row in table if n < len(row)) for n in range(len(table[0]))]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        if any(state.mirror_pair for state in self.states[:_MOST_PRINTED]):
            lines.append("* Half of these are mirror images of the others.")
        return "\n".join(lines)
