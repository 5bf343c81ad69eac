"""Cells: choices of one well for each motion, with the atoms labelled."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from openmmfalcon.analysis.equivalence import images_of
from openmmfalcon.analysis.motions import Motion
from openmmfalcon.analysis.wells import Wells
from openmmfalcon.molecule.automorphisms import Symmetries

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble

_CODES_AT_ONCE = 2_000_000
# The draws that a cell's peak is climbed on, the starts that are compared, and the steps of the climb.
_PEAK_SAMPLE, _PEAK_STARTS, _PEAK_STEPS = 4000, 32, 4
# A representative is the lowest in energy of this share of the draws, the nearest to the peak.
_NEAREST_SHARE = 0.02


class Split(NamedTuple):
    """A motion with several wells. A cell's code is the sum of its wells' random 64-bit `keys`."""

    motion: Motion
    wells: Wells
    keys: np.ndarray


class Cells:
    """The K cells that hold a draw of any weight.

    Attributes:
        rows: the draws whose weight is not zero.
        of_row: the cell of each.
        wells: (motions, K).
    """

    def __init__(self, ensemble: "Ensemble", splits: list[Split]) -> None:
        self._draws, self._splits = ensemble._draws, splits
        self.rows = np.flatnonzero(ensemble.weights)
        self._sizes = abs(ensemble.weights[self.rows])
        self._coordinates = [
            motion.coordinates(self._draws.positions, self.rows, motion.atoms, 1) for motion, _, _ in splits
        ]
        codes = np.zeros(len(self.rows), dtype=np.uint64)
        for split, coordinates in zip(splits, self._coordinates, strict=True):
            codes += split.keys[split.wells(coordinates)]
        self.of_row = np.unique(codes, return_inverse=True)[1]
        self._totals = np.bincount(self.of_row, self._sizes)
        shares, distances = self._sizes / self._totals[self.of_row], np.zeros(len(self.rows))
        for part in (part for coordinates in self._coordinates for z in coordinates for part in (z.real, z.imag)):
            distances += (part - np.bincount(self.of_row, shares * part)[self.of_row]) ** 2
        # By cell, and within one from its mean outwards.
        self._order = np.argsort(self.of_row + distances / (2 * distances.max() + 1))
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(self.of_row))])
        self._central = self._order[self._bounds[:-1]]
        wells = [split.wells(z[:, self._central]) for split, z in zip(splits, self._coordinates, strict=True)]
        self.wells = np.array(wells, dtype=np.int16).reshape(len(splits), len(self._central))

    def orbits(self, symmetries: Symmetries) -> np.ndarray:
        """(3, K): the least code of each cell's relabellings, the least of its mirror images, and the former's count.

        A cell goes where its most central draw does: one near a boundary may cross it when atoms are exchanged.
        """
        rows, images = self.rows[self._central], [images_of(split.motion, symmetries) for split in self._splits]
        # Symmetries that differ only in motions with a single well act alike.
        actions = np.unique(np.column_stack([symmetries.hands, *(which for _, which in images)]), axis=0)
        found = []
        for chunk in np.array_split(rows, min(math.ceil(len(rows) * len(actions) / _CODES_AT_ONCE), len(rows))):
            codes = np.zeros((len(actions), len(chunk)), dtype=np.uint64)
            for (motion, wells, keys), (distinct, _), which in zip(self._splits, images, actions.T[1:], strict=True):
                labels = [wells(motion.coordinates(self._draws.positions, chunk, *image)) for image in distinct]
                codes += keys[np.array(labels)][which]
            direct = np.sort(codes[actions[:, 0] > 0], axis=0)
            mirrored = codes[actions[:, 0] < 0].min(0, initial=np.iinfo(np.uint64).max)
            found.append([direct[0], mirrored, (direct[1:] != direct[:-1]).sum(0, dtype=np.uint64) + 1])
        return np.hstack(found)

    def shown(self, state_of_cell: np.ndarray) -> np.ndarray:
        """For each state, the cell that stands for it: a well-filled one whose first angles are positive."""
        heaviest = np.zeros(state_of_cell.max() + 1)
        np.maximum.at(heaviest, state_of_cell, self._totals)
        sines = [-np.round(1.5 * z[0, self._central].imag) for z in reversed(self._coordinates)]
        order = np.lexsort((*sines, self._totals < heaviest[state_of_cell] / 4, state_of_cell))
        return order[np.unique(state_of_cell[order], return_index=True)[1]]

    def peak(self, cell: int) -> tuple[list[np.ndarray], int]:
        """Each motion's coordinates where the cell is densest, by mean shift, and a representative draw near there.

        The mean will not do: in a cell with two shallow dips it lies on the ridge between them.
        """
        members = self._order[self._bounds[cell] : self._bounds[cell + 1]]
        members = members[:: math.ceil(len(members) / _PEAK_SAMPLE)]
        rows, weights = self.rows[members], self._sizes[members]
        if not self._splits:
            return [], int(rows[self._draws.energies[rows].argmin()])
        points = np.vstack([z[:, members] for z in self._coordinates])
        squares = (abs(points) ** 2).sum(0)
        width = (squares @ weights - (abs(points @ weights) ** 2).sum() / weights.sum()) / weights.sum() / 2 + 1e-6
        peaks = points[:, :: math.ceil(len(members) / _PEAK_STARTS)]
        for _ in range(_PEAK_STEPS):
            distances = squares + (abs(peaks) ** 2).sum(0)[:, None] - 2 * (peaks.conj().T @ points).real
            kernels = weights * (np.exp(-distances / width) + 1e-30)
            peaks = points @ kernels.T / kernels.sum(1)
        best = kernels.sum(1).argmax()
        nearest = rows[np.argsort(distances[best])[: math.ceil(_NEAREST_SHARE * len(rows))]]
        ends = np.cumsum([len(z) for z in self._coordinates])
        return np.split(peaks[:, best], ends[:-1]), int(nearest[self._draws.energies[nearest].argmin()])
