"""Trains alanine peptides from energies alone, and prints time, memory, ESS and each residue's φ > 0 free energy.

The ESS is of plain importance sampling: the median and the lowest of three draws, with no weight clipped. The clipped
ESS, without the heaviest 0.2% of draws, is what the papers report. Memory is the process's peak so far.
"""

import argparse
import itertools
import resource
import time

import numpy as np
from alanines import NAMES_HELP, PAPER, Peptide, basin_free_energies
from paper_metrics import clipped_ess_fraction

from openmmfalcon import Ensemble, Estimate, FalconSampler, UnreliableEstimateError
from openmmfalcon.inference.diagnostics import HEAVY_WEIGHTS


def describe_ess(sampler: FalconSampler, n: int) -> str:
    started = time.perf_counter()
    true, clipped = [], []
    for ensemble in sampler.batches(3 * n, n, refine=False):
        true.append(ensemble.ess_fraction)
        clipped.append(clipped_ess_fraction(ensemble.weights))
    return (
        f"ESS {np.median(true):.3f} (lowest {min(true):.3f}, clipped {np.median(clipped):.3f}), "
        f"{3 * n / (time.perf_counter() - started):,.0f} draws/s, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
    )


def basins(ensemble: Ensemble) -> Estimate:
    return Estimate(*basin_free_energies(ensemble))


def run(name: str, seed: int, options: argparse.Namespace) -> Estimate | None:
    peptide = Peptide.named(name)
    started = time.perf_counter()
    sampler = peptide.sampler(seed=seed, cache=options.cache).train(time_limit=options.seconds)
    if options.unchecked:
        sampler._model.record.heavy_shares = [0.0] * len(HEAVY_WEIGHTS)
    sampler.sample(1)  # includes the coverage check
    seconds = time.perf_counter() - started
    print(f"{name}, seed {seed}: trained in {seconds:.0f} s, {describe_ess(sampler, options.n)}", flush=True)
    if options.unchecked:
        return None
    started = time.perf_counter()
    ensemble = sampler.sample_until(basins, options.error)
    seconds = time.perf_counter() - started
    print(f"    φ > 0 in kT, from {len(ensemble):,} draws in {seconds:.0f} s: {basins(ensemble)}", flush=True)
    return basins(ensemble)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=PAPER, help=NAMES_HELP)
    parser.add_argument("--seconds", type=float, help="the time limit of training (default: default training)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="one training for each")
    parser.add_argument("-n", type=int, default=200_000, help="draws for each ESS")
    parser.add_argument("--error", type=float, default=0.15, help="the goal for the free energies in kT")
    parser.add_argument("--unchecked", action="store_true", help="ESS only: no coverage check, and so no repairs")
    parser.add_argument("--cache", action="store_true", help="keep and reuse the models")
    options = parser.parse_args()
    for name in options.names:
        estimates = []
        for seed in options.seeds:
            try:
                estimates.append(run(name, seed, options))
            except UnreliableEstimateError as refusal:
                print(f"{name}, seed {seed}: refused. {refusal}", flush=True)
        for a, b in itertools.combinations(filter(None, estimates), 2):
            largest = np.max(abs(a.value - b.value) / np.hypot(a.error, b.error))
            print(f"    two trainings differ by at most {largest:.1f} combined errors", flush=True)


if __name__ == "__main__":
    main()
