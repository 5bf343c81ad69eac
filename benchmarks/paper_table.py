"""The paper's table for one peptide: our model, the floor of each distance, the published figures and a verdict."""

import math
from typing import NamedTuple

import numpy as np
from alanines import Peptide, basin_free_energies
from paper_metrics import Sample, clipped_ess_fraction
from reference_peptide import Reference

from openmmfalcon import Ensemble, FalconSampler, UnreliableEstimateError
from openmmfalcon.inference.workers import Workers

PAPER_COUNT = 10_000
SOURCES = """\
The published figures are those of "FALCON: Few-step Accurate Likelihoods for Continuous Flows", for its own models and
for its baselines ECNF++ and SBG. They are taken from summaries of the paper, not from its own tables. The Systems and
measures are those of its benchmark, transferable-samplers; the reference frames are not its frames."""
# ESS, energy-W2 and torus-W2.
PUBLISHED: dict[str, dict[str, tuple[float | None, ...]]] = {
    "ace_ala_nme": {
        "FALCON": (0.067, 0.225, 0.402),
        "FALCON-A": (0.097, 0.512, 0.180),
        "ECNF++": (0.275, 0.914, 0.189),
        "SBG": (0.030, 0.873, 0.439),
    },
    "ala3": {
        "FALCON": (0.077, 0.544, 0.452),
        "FALCON-A": (0.104, None, None),
        "ECNF++": (0.003, 2.206, 0.962),
        "SBG": (0.052, 0.758, None),
    },
    "ace_ala3_nme": {"FALCON": (0.055, 0.686, 0.858), "ECNF++": (None, 5.638, 1.002), "SBG": (0.046, 1.068, None)},
    "ala6": {"FALCON": (0.060, 0.892, 1.256), "ECNF++": (0.006, 10.668, 1.902), "SBG": (0.034, 1.021, None)},
}
_FALCON_GPU_HOURS = {"ace_ala_nme": 7.65, "ala6": 25.76}
_MEASURES = ("ESS", "energy-W2", "torus-W2")
# Frames that repeat each other raise a floor, which would make it easier to reach.
_LEAST_INDEPENDENT_SHARE = 0.75
_MOST_TRANSPORTS_AT_ONCE = 4  # each takes 4 n² bytes


class Mean(NamedTuple):
    value: float
    error: float

    @classmethod
    def of(cls, values: np.ndarray | list[float]) -> "Mean":
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values)))

    def __str__(self) -> str:
        return f"{self.value:.3f} ± {self.error:.3f}"


def judge(found: Mean, published: list[float], floor: Mean | None, *, higher_is_better: bool = False) -> str | None:
    """How a measure passes, or None. A measure with no published figure can pass only by its floor."""
    if published and (found.value > max(published) if higher_is_better else found.value < min(published)):
        return "beats every published figure"
    if floor and found.value - floor.value <= 3 * math.hypot(found.error, floor.error):
        return "is within three standard errors of the floor"
    return None


def reference_sample(reference: Reference, rows: np.ndarray, kt: float) -> Sample:
    return Sample.of(reference.backbone, reference.frames[rows], reference.energies[rows] / kt)


def print_table(
    name: str, peptide: Peptide, sampler: FalconSampler, reference: Reference, count: int, draws: int, repeats: int
) -> bool:
    """Each repeat resamples `count` of `draws` fresh draws by their plain weights. Returns whether the model passes."""
    random = np.random.default_rng(0)
    whole = [reference.pick(count, random) for _ in range(repeats)]
    apart = [reference.pick_apart(count, random) for _ in range(repeats)]
    ensembles = [sampler.sample(draws, refine=False) for _ in range(repeats)]
    pairs = [
        (_resampled(ensemble, reference, count, peptide.kt), reference_sample(reference, rows, peptide.kt))
        for ensemble, rows in zip(ensembles, whole, strict=True)
    ]
    pairs += [tuple(reference_sample(reference, rows, peptide.kt) for rows in halves) for halves in apart]
    with Workers(_MOST_TRANSPORTS_AT_ONCE) as workers:
        distances = np.array(workers.map(lambda pair: pair[0].distances(pair[1]), pairs))
    found = [Mean.of([clipped_ess_fraction(each.weights) for each in ensembles]), *map(Mean.of, distances[:repeats].T)]
    floors = [None, *map(Mean.of, distances[repeats:].T)]

    published, diagnostics = PUBLISHED.get(name, {}), ensembles[0].diagnostics
    true_ess = Mean.of([each.ess_fraction for each in ensembles])
    print("| | true ESS | clipped ESS | energy-W2 | torus-W2 |\n|---|---|---|---|---|")
    print("| **openmmfalcon** | {} | {} | {} | {} |".format(true_ess, *found))
    print("| floor: reference against reference | | | {1} | {2} |".format(*floors))
    for method, figures in published.items():
        print(f"| {method} | |", " | ".join("–" if each is None else f"{each:.3f}" for each in figures), "|")

    merged = Ensemble.merge(ensembles)
    share = np.mean([reference.independent_share(rows) for rows in whole])
    floor_share = np.mean([reference.independent_share(rows) for halves in apart for rows in halves])
    rival = f" (FALCON: {_FALCON_GPU_HOURS[name]} GPU hours)" if name in _FALCON_GPU_HOURS else ""
    print(f"\n- Means of {repeats} draws of {draws:,}, each resampled to {count:,}, with standard errors.")
    print(f"- True ESS of all {len(merged):,} draws together: {merged.ess_fraction:.3f}.")
    print(f"- Training took {sampler._model.record.seconds:.0f} s{rival}.")
    print(f"- Round-trip error of the {diagnostics.steps}-step map: {diagnostics.round_trip_error:.2g}.")
    print(f"- Independent share of the reference frames: {share:.2f}, and {floor_share:.2f} in the floor's halves.")
    print(f"- {_compare_basins(merged, reference)}")
    return _print_verdicts(found, floors, list(published.values()), floor_share, count, draws)


def _print_verdicts(
    found: list[Mean],
    floors: list[Mean | None],
    published: list[tuple[float | None, ...]],
    floor_share: float,
    count: int,
    draws: int,
) -> bool:
    """Say which comparisons count and how each measure fares. Returns whether all of them pass."""
    if floor_share < _LEAST_INDEPENDENT_SHARE:
        print("- The floor does not count, since its frames are too alike. A longer reference run would lower it.")
        floors = [None] * len(floors)
    if count != PAPER_COUNT:
        print(f"- The published figures do not count, since they are for {PAPER_COUNT:,} conformations.")
        published = []
    elif draws != PAPER_COUNT:
        print(f"- The distances are not like for like: the paper resamples from {PAPER_COUNT:,} draws.")
    passed = True
    for index, measure in enumerate(_MEASURES):
        figures = [each[index] for each in published if each[index] is not None]
        verdict = judge(found[index], figures, floors[index], higher_is_better=measure == "ESS")
        print(f"- {measure} {verdict or 'neither beats every published figure nor reaches a floor'}.")
        passed &= verdict is not None
    return passed


def _resampled(ensemble: Ensemble, reference: Reference, count: int, kt: float) -> Sample:
    picked = ensemble.resample(count)
    positions, energies = (each.value_in_unit(each.unit) for each in (picked.positions, picked.potential_energies))
    return Sample.of(reference.backbone, positions, energies / kt)


def _compare_basins(ensemble: Ensemble, reference: Reference) -> str:
    try:
        (values, errors), (expected, expected_errors) = basin_free_energies(ensemble), reference.basin_free_energies()
    except UnreliableEstimateError as refusal:
        return f"The φ > 0 free energies are refused. {refusal}"
    largest = np.max(abs(values - expected) / np.hypot(errors, expected_errors))
    listed = ", ".join(str(Mean(*each)) for each in zip(values, errors, strict=True))
    return f"φ > 0 free energies in kT: {listed}; at most {largest:.1f} combined errors from the reference's."
