"""Sort the draws into conformer states: sets of cells that the molecule's symmetries turn into each other."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from openmm import unit

from openmmfalcon import arguments
from openmmfalcon.analysis.cells import Cells, Split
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
from openmmfalcon.quantities import bare

if TYPE_CHECKING:
    from openmmfalcon.ensemble import Ensemble

_WELL_SAMPLE = 100_000


def find_conformers(
    ensemble: "Ensemble", *, torsions: Any = None, barrier: Any = None, merge_mirror_images: bool = True
) -> ConformerTable:
    """See `Ensemble.conformers`."""
    arguments.check_choice(merge_mirror_images, "merge_mirror_images", (True, False))
    depth = _barrier_in_kt(barrier, ensemble.temperature._value)
    ensemble._estimator.require_sound_weights()
    motions, symmetries = _motions(ensemble, torsions)
    splits = _find_wells(ensemble, motions, symmetries, depth)
    cells = Cells(ensemble, splits)
    direct, mirrored, copies = cells.orbits(symmetries)
    is_pair = (direct != mirrored) & (merge_mirror_images and bool((symmetries.hands < 0).any()))
    codes, state_of_cell = np.unique(np.where(is_pair, np.minimum(direct, mirrored), direct), return_inverse=True)
    labels = np.full(len(ensemble), len(codes))
    labels[cells.rows] = state_of_cell[cells.of_row]
    states, estimates = _measure(ensemble, labels, len(codes))

    rank = np.full(len(codes) + 1, -1)
    rank[states] = np.arange(len(states))
    listed = cells.wells[:, rank[state_of_cell] >= 0]
    columns = {n: split.motion for n, split in enumerate(splits) if listed[n].min() < listed[n].max()}
    shown = cells.shown(state_of_cell)[states]
    peaks, rows = zip(*map(cells.peak, shown), strict=True)
    frames = ensemble._draws.positions[list(rows)]
    shapes = {
        motion.name: motion.describe(np.array([peak[n] for peak in peaks]), frames) for n, motion in columns.items()
    }
    conformers = [
        Conformer(
            *estimates[n],
            geometry={name: column[n] for name, column in shapes.items()},
            copies=int(copies[cell]) * (2 if is_pair[cell] else 1),
            mirror_pair=bool(is_pair[cell]),
            draw=rows[n],
            positions=unit.Quantity(frames[n], unit.nanometer),
        )
        for n, cell in enumerate(shown)
    ]
    atoms = {motion.name: motion.atoms for motion in columns.values()}
    ranks = rank[labels]
    return ConformerTable(tuple(conformers), _pooled(ensemble, ranks), ranks, atoms, ensemble.topology)


def _barrier_in_kt(barrier: Any, temperature: float) -> float:
    if barrier is None:
        return 1.0
    expected = "a molar energy of zero or more, in kJ/mol if bare"
    given = bare(barrier, unit.kilojoule_per_mole)
    energy = arguments.real_number(given, "barrier", expected, lambda x: 0 <= x < math.inf)
    return energy / thermal_energy(temperature)._value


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


def _find_wells(ensemble: "Ensemble", motions: Iterable[Motion], symmetries: Symmetries, barrier: float) -> list[Split]:
    """The wells come from every copy of the draws, so that equivalent motions get the same ones."""
    rows, weights = weighted_sample(ensemble, _WELL_SAMPLE)
    variances = weights**2 * max(1.0, effective_count(weights) / ensemble.ess)
    rng, splits = np.random.default_rng(0), []
    for motion in motions:
        images = images_of(motion, symmetries)[0]
        coordinates = np.hstack([motion.coordinates(ensemble._draws.positions, rows, *image) for image in images])
        # Copies are not new draws, so they are given no credit for reducing the noise.
        copies = len(images)
        wells = Wells(coordinates, np.tile(weights / copies, copies), np.tile(variances / copies, copies), barrier)
        if wells.count > 1:
            splits.append(Split(motion, wells, rng.integers(2**64, size=wells.count, dtype=np.uint64)))
    return splits


def _measure(ensemble: "Ensemble", labels: np.ndarray, count: int) -> tuple[list[int], list[tuple[Estimate, Estimate]]]:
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
    states = [state for state in np.argsort(-populations, kind="stable").tolist() if errors[state] > 0]
    return states, [
        (Estimate(p, p * error), in_kj_per_mol(math.log(populations[first] / p), difference, temperature))
        for p, error, difference in np.column_stack([populations, errors, differences])[states].tolist()
    ]


def _pooled(ensemble: "Ensemble", labels: np.ndarray) -> Estimate:
    """The complement of the listed states, whose error is a bound where the rest has too few draws to measure."""
    error = math.nan
    with suppress(UnreliableEstimateError):
        error = ensemble._estimator.average(labels >= 0)[1]
    return Estimate(float(ensemble.weights[labels < 0].sum()), error)
