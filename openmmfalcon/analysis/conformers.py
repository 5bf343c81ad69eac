"""Sort the draws into conformer states.

A *cell* is a choice of one well for each motion, with the atoms labelled. A *state* is the set of cells that the
molecule's symmetries turn into each other. Which cells those are is read from each one's most central draw, since
the draws near a boundary may cross it when equivalent atoms are exchanged.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from openmm import unit

from openmmfalcon import arguments
from openmmfalcon.analysis.conformer_table import Conformer, ConformerTable
from openmmfalcon.analysis.equivalence import ensemble_symmetries, images_of, keeping
from openmmfalcon.analysis.motions import Motion, find_centres, find_puckers, find_torsions, skeleton
from openmmfalcon.analysis.selection import weighted_sample
from openmmfalcon.analysis.structure import Structure
from openmmfalcon.analysis.wells import Wells
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.estimate import Estimate, in_kj_per_mol, thermal_energy
from openmmfalcon.inference.weights import effective_count
from openmmfalcon.molecule.automorphisms import Symmetries
from openmmfalcon.molecule.options import named_torsions
from openmmfalcon.molecule.symmetry import symmetry_classes

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble

_WELL_SAMPLE = 100_000
# A representative is the lowest in energy of this share of a cell's draws, the most central, and of at most so many.
_CENTRAL_SHARE, _MOST_CENTRAL = 0.05, 50
_CODES_AT_ONCE = 1_000_000


class _Split(NamedTuple):
    """A motion with several wells. A cell's code is the sum of its wells' random 64-bit `keys`."""

    motion: Motion
    wells: Wells
    keys: np.ndarray


def find_conformers(
    ensemble: "Ensemble", *, torsions: Any = None, barrier: Any = None, merge_mirror_images: bool = True
) -> ConformerTable:
    """See `Ensemble.conformers`."""
    arguments.check_choice(merge_mirror_images, "merge_mirror_images", (True, False))
    depth = _barrier_in_kt(barrier, ensemble.temperature._value)
    ensemble._estimator.require_sound_weights()
    motions, symmetries = _motions(ensemble, torsions)
    splits = _find_wells(ensemble, motions, symmetries, depth)
    cells = _Cells(ensemble, splits)

    direct, mirrored, copies = _orbits(ensemble._draws.positions, cells.central, splits, symmetries)
    codes = np.minimum(direct, mirrored) if merge_mirror_images else direct
    distinct, state_of_cell = np.unique(codes, return_inverse=True)
    labels = np.full(len(ensemble), len(distinct))
    labels[cells.rows] = state_of_cell[cells.of_row]
    states, populations, free_energies = _measure(ensemble, labels, len(distinct))

    rank = np.full(len(distinct) + 1, -1)
    rank[states] = np.arange(len(states))
    labels = rank[labels]
    listed = cells.wells[:, rank[state_of_cell] >= 0]
    columns = np.flatnonzero(listed.min(1) < listed.max(1)).tolist()
    conformers = []
    for cell, population, free_energy in zip(
        cells.shown(state_of_cell)[states], populations, free_energies, strict=True
    ):
        row = cells.representative(cell)
        frame = ensemble._draws.positions[row].copy()
        has_mirror_image = bool((symmetries.hands < 0).any() and direct[cell] != mirrored[cell])
        conformers.append(
            Conformer(
                population=population,
                free_energy=free_energy,
                geometry={
                    splits[n].motion.name: splits[n].motion.describe(cells.means[n][:, cell], frame) for n in columns
                },
                copies=int(copies[cell]) * (2 if has_mirror_image and merge_mirror_images else 1),
                mirror_pair=has_mirror_image and merge_mirror_images,
                draw=row,
                positions=unit.Quantity(frame, unit.nanometer),
            )
        )
    atoms = {splits[n].motion.name: splits[n].motion.atoms for n in columns}
    return ConformerTable(tuple(conformers), _pooled(ensemble, labels), labels, atoms, ensemble.topology)


def _barrier_in_kt(barrier: Any, temperature: float) -> float:
    if barrier is None:
        return 1.0
    energy = barrier
    if unit.is_quantity(barrier) and barrier.unit.is_compatible(unit.kilojoule_per_mole):
        energy = barrier.value_in_unit(unit.kilojoule_per_mole)
    if isinstance(energy, bool) or not isinstance(energy, Real) or not 0 <= float(energy) < math.inf:
        raise FalconError(f"barrier must be a molar energy of zero or more, in kJ/mol if bare, not {barrier!r}.")
    return float(energy) / thermal_energy(temperature)._value


def _motions(ensemble: "Ensemble", chosen: Any) -> tuple[list[Motion], Symmetries]:
    structure = Structure(ensemble)
    chemistry = structure.chemistry
    graph, colours = skeleton(chemistry)
    classes = symmetry_classes(graph, colours)
    torsions, centres = find_torsions(structure, graph, classes), find_centres(structure, graph)
    symmetries = ensemble_symmetries(ensemble, graph, classes, centres + torsions)
    inverting = [c for c in centres if chemistry.coordination(c.atoms[1]) == 3 and chemistry.symbol(c.atoms[1]) != "C"]
    motions: list[Motion] = [*torsions, *find_puckers(structure), *inverting]
    if chosen is None:
        return motions, symmetries
    axes = [set(axis) for axis in named_torsions(chosen, chemistry, structure.labels)]
    for axis in axes:
        if not any(motion.pivots >= axis for motion in motions):
            raise FalconError(
                f"The bond {structure.labels.join(sorted(axis))} has a threefold rotor at one end, or lies in a ring "
                "of three atoms, so it tells no conformers apart. Leave it out of torsions."
            )
    # A dihedral that ends on an inverting centre does not place the other substituent, so the centre comes along.
    motions = [motion for motion in motions if any(motion.pivots >= axis or motion.pivots < axis for axis in axes)]
    return motions, keeping(symmetries, motions)


def _find_wells(
    ensemble: "Ensemble", motions: Iterable[Motion], symmetries: Symmetries, barrier: float
) -> list[_Split]:
    """The wells come from every copy of the draws, so that equivalent motions get the same ones."""
    rows, weights = weighted_sample(ensemble, _WELL_SAMPLE)
    variances = weights**2 * max(1.0, effective_count(weights) / ensemble.ess)
    rng, splits = np.random.default_rng(0), []
    for motion in motions:
        images = images_of(motion, symmetries)[0]
        coordinates = np.hstack([motion.coordinates(ensemble._draws.positions, rows, *image) for image in images])
        # Copies are not new draws, so they are given no credit for reducing the noise.
        wells = Wells(
            coordinates, *(np.tile(each / len(images), len(images)) for each in (weights, variances)), barrier
        )
        if wells.count > 1:
            splits.append(_Split(motion, wells, rng.integers(2**64, size=wells.count, dtype=np.uint64)))
    return splits


class _Cells:
    """The K cells that hold a draw of any weight.

    Attributes:
        rows: the draws whose weight is not zero.
        of_row: the cell of each.
        means: for each motion, its (C, K) mean coordinates.
        wells: (motions, K).
        central: (K,) the draw nearest to each cell's mean.
    """

    def __init__(self, ensemble: "Ensemble", splits: list[_Split]) -> None:
        positions, self._energies = ensemble._draws.positions, ensemble._draws.energies
        self.rows = np.flatnonzero(ensemble.weights)
        sizes = abs(ensemble.weights[self.rows])
        measured = [split.motion.coordinates(positions, self.rows, split.motion.atoms, 1) for split in splits]
        codes, distances = np.zeros(len(self.rows), dtype=np.uint64), np.zeros(len(self.rows))
        for split, coordinates in zip(splits, measured, strict=True):
            codes += split.keys[split.wells(coordinates)]
        self.of_row = np.unique(codes, return_inverse=True)[1]
        self._counts, self._totals = np.bincount(self.of_row), np.bincount(self.of_row, sizes)
        shares = sizes / self._totals[self.of_row]
        self.means = []
        for coordinates in measured:
            parts = [[np.bincount(self.of_row, shares * part) for part in (z.real, z.imag)] for z in coordinates]
            self.means.append(np.array([real + 1j * imaginary for real, imaginary in parts], dtype=np.complex64))
            distances += (abs(coordinates - self.means[-1][:, self.of_row]) ** 2).sum(0)
        order = np.argsort(self.of_row + distances / (2 * distances.max() + 1))
        self._by_centrality, self._starts = self.rows[order], np.cumsum(self._counts) - self._counts
        self.central = self._by_centrality[self._starts]
        wells = [split.wells(z[:, order[self._starts]]) for split, z in zip(splits, measured, strict=True)]
        self.wells = np.array(wells, dtype=np.int16).reshape(len(splits), len(self.central))

    def representative(self, cell: int) -> int:
        count = min(math.ceil(_CENTRAL_SHARE * self._counts[cell]), _MOST_CENTRAL)
        rows = self._by_centrality[self._starts[cell] :][:count]
        return int(rows[self._energies[rows].argmin()])

    def shown(self, state_of_cell: np.ndarray) -> np.ndarray:
        """For each state, the cell that stands for it: a well-filled one whose first angles are positive."""
        heaviest = np.zeros(state_of_cell.max() + 1)
        np.maximum.at(heaviest, state_of_cell, self._totals)
        sines = sum((mean[0].imag / 2**n for n, mean in enumerate(self.means)), np.zeros(len(state_of_cell)))
        order = np.lexsort((-sines, self._totals < heaviest[state_of_cell] / 4, state_of_cell))
        return order[np.unique(state_of_cell[order], return_index=True)[1]]


def _orbits(positions: np.ndarray, rows: np.ndarray, splits: list[_Split], symmetries: Symmetries) -> np.ndarray:
    """(3, rows): the least code of a draw's relabellings, the least of its mirror images, and the former's count."""
    images = [images_of(split.motion, symmetries) for split in splits]
    # Symmetries that differ only in motions with a single well act alike.
    actions = np.unique(np.column_stack([symmetries.hands, *(which for _, which in images)]), axis=0)
    found = []
    for chunk in np.array_split(rows, min(math.ceil(len(rows) * len(actions) / _CODES_AT_ONCE), len(rows))):
        codes = np.zeros((len(actions), len(chunk)), dtype=np.uint64)
        for (motion, wells, keys), (distinct, _), which in zip(splits, images, actions.T[1:], strict=True):
            codes += keys[np.array([wells(motion.coordinates(positions, chunk, *image)) for image in distinct])][which]
        direct = np.sort(codes[actions[:, 0] > 0], axis=0)
        mirrored = codes[actions[:, 0] < 0].min(0, initial=np.iinfo(np.uint64).max)
        found.append([direct[0], mirrored, (direct[1:] != direct[:-1]).sum(0, dtype=np.uint64) + 1])
    return np.hstack(found)


def _measure(ensemble: "Ensemble", labels: np.ndarray, count: int) -> tuple[np.ndarray, list[Estimate], list[Estimate]]:
    """The supported states, most populated first, with their populations and their free energies above the first."""
    estimator, temperature = ensemble._estimator, ensemble.temperature._value
    populations, errors = estimator.partition(labels, count)
    first = int(populations.argmax())
    if math.isnan(errors[first]):
        raise UnreliableEstimateError(
            f"The draws cannot support even the most populated of {count:,} conformers, which has "
            f"{populations[first]:.2%} of the weight. Draw more samples, or define fewer states with torsions=[...]."
        )
    differences = estimator.partition(labels, count, reference=labels == first)[1]
    differences[first] = 0.0
    states = np.array([state for state in np.argsort(-populations, kind="stable") if errors[state] > 0])
    return (
        states,
        [Estimate(float(populations[state]), float(populations[state] * errors[state])) for state in states],
        [
            in_kj_per_mol(math.log(populations[first] / populations[state]), float(differences[state]), temperature)
            for state in states
        ],
    )


def _pooled(ensemble: "Ensemble", labels: np.ndarray) -> Estimate:
    """The complement of the listed states, whose error is a bound where the rest has too few draws to measure."""
    error = math.nan
    with suppress(UnreliableEstimateError):
        error = ensemble._estimator.average(labels >= 0)[1]
    return Estimate(float(ensemble.weights[labels < 0].sum()), error)
