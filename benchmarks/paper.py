"""The FALCON paper's benchmark on its four peptides, in Markdown.

table       our model beside the published figures and the floor of each distance; exits with 1 if it falls short
references  the runs by OpenMM alone: mean energies, φ > 0 free energies and how far they have converged
sweep       steps, time grids and cycle weights
checks      the separately trained inverse, and continuous flows with each solver and trace

Reference runs are started or extended as needed, which takes half an hour of one core for all four, and are kept.
"""

import argparse
import sys
from pathlib import Path

from alanines import NAMES_HELP, PAPER, Peptide
from paper_studies import Study
from paper_table import PAPER_COUNT, SOURCES, print_table

from openmmfalcon import Cartesian, FalconError

_CARTESIAN_SIZES = ("width", "blocks", "heads", "conditioning", "batch_size")


def run(name: str, options: argparse.Namespace) -> bool:
    """Print one peptide's section, and return whether it passes."""
    print(f"## {name}\n", flush=True)
    peptide = Peptide.named(name)
    reference = peptide.reference(options.references / name, options.reference_seconds)
    convergence, converged = reference.convergence()
    if options.report in ("table", "references") or not converged:
        print(f"The reference has {'' if converged else 'NOT '}converged: {convergence}\n", flush=True)
    if options.report == "references":
        return converged

    cartesian = None
    if options.architecture == "cartesian":
        cartesian = Cartesian(**{key: getattr(options, key) for key in (*_CARTESIAN_SIZES, "objective")})
    shared = {"seed": options.seed, "cache": options.cache, "device": options.device}
    if options.report == "table":
        sampler = peptide.sampler(architecture=cartesian or "internal", model=options.model, **shared)
        if options.seconds:
            sampler.train(time_limit=options.seconds)
        draws = options.draws or options.count
        return print_table(name, peptide, sampler, reference, options.count, draws, options.repeats) and converged
    teacher = peptide.sampler(**shared)
    study = Study(peptide, teacher, reference, cartesian, options.iterations, options.steps, options.count)
    (study.sweep if options.report == "sweep" else study.check)()
    return converged


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("report", nargs="?", default="table", choices=("table", "references", "sweep", "checks"))
    add("names", nargs="*", help=f"{NAMES_HELP} (default: all four, but the first alone for sweep and checks)")
    default_folder = Path(__file__).resolve().parents[1] / "build" / "peptide_references"
    add("--references", type=Path, default=default_folder, help="their folder (default: build/peptide_references)")
    add("--reference-seconds", type=float, help="each run's least processor time (default: atoms³ / 200)")
    add("--count", type=int, default=PAPER_COUNT, help="conformations on each side of a distance")
    add("--cache", action="store_true", help="keep and reuse the models")
    add("--seed", type=int, default=0, help="of the model")
    add("--device", help="where the model runs")
    add("--architecture", choices=("internal", "cartesian"), default="internal")
    add = parser.add_argument_group("the table").add_argument
    add("--draws", type=int, help="draws to resample from (default: the count)")
    add("--repeats", type=int, default=10, help="draws in each mean")
    add("--seconds", type=float, help="train for this long first (default: default training)")
    add("--model", type=Path, help="a saved model of the one peptide named")
    add = parser.add_argument_group("sweep and checks").add_argument
    add("--iterations", type=int, default=3000, help="of each training")
    add("--steps", type=int, default=8, help="jumps, where they are not swept")
    add = parser.add_argument_group("the Cartesian architecture (default: the paper's)").add_argument
    for size in _CARTESIAN_SIZES:
        add(f"--{size.replace('_', '-')}", type=int)
    add("--objective", choices=("meanflow", "additive"), help="FALCON or FALCON-A")
    options = parser.parse_intermixed_args()
    if options.repeats < 2 or min(options.count, options.iterations, options.steps) < 1:
        parser.error("a standard error needs at least 2 repeats, and --count, --iterations and --steps at least 1")
    options.names = options.names or (PAPER if options.report in ("table", "references") else PAPER[:1])
    return options


def main() -> int:
    options, failed = parse_options(), []
    for name in options.names:
        try:
            passed = run(name, options)
        except FalconError as refusal:
            passed = False
            print(f"Refused. {refusal}")
        failed += [] if passed else [name]
        print(flush=True)
    if options.report == "table":
        success = "beats every published figure or is within three standard errors of the floor"
        print(f"**Verdict:** the model {'falls short on ' + ', '.join(failed) if failed else success}.\n\n{SOURCES}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
