"""What the flow map and the warp each add to the ESS of a trained model.

"No warp" fits a larger flow map to uniform torsions with the same stiff stage, for about as long as training took.
"""

import argparse
import time

import numpy as np
import torch
from alanines import NAMES_HELP, Peptide

from openmmfalcon import FalconSampler
from openmmfalcon.flow.networks import TorusNetwork
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.workers import Workers
from openmmfalcon.training.flow_stage import train_flow_map


def describe(sampler: FalconSampler, n: int, step_counts: tuple[int, ...]) -> str:
    parts = []
    for steps in step_counts:
        started = time.process_time()
        ess = sampler.sample(n, steps=steps, refine=False).ess_fraction
        parts.append(f"{ess:.3f} at {steps} ({(time.process_time() - started) / n * 1e6:.0f} µs)")
    return ", ".join(parts)


def fit_without_warp(target: Target, iterations: int, cycle_weight: float | None = None) -> None:
    """Make the warp the identity, and put a new and larger flow map in its place."""
    proposal = target.proposal
    proposal.warp.last_weight.data.zero_()
    proposal.warp.last_bias.data.zero_()
    network = TorusNetwork(proposal.n_soft, 96, 3, 3, torch.Generator().manual_seed(0))
    proposal.flow.network = network.to(proposal.times.device)
    draws, seed = min(1_000_000, 1000 * iterations), np.random.SeedSequence(0)
    with Workers(2) as workers:
        train_flow_map(target, 1.0, draws, iterations, workers, seed, lambda done: None, cycle_weight=cycle_weight)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["ace_ala_nme", "ala3"], help=NAMES_HELP)
    parser.add_argument("-n", type=int, default=100_000)
    parser.add_argument("--iterations", type=int, default=3000, help="of the flow map without a warp")
    parser.add_argument("--cache", action="store_true", help="keep and reuse the models")
    options = parser.parse_args()
    for name in options.names:
        sampler = Peptide.named(name).sampler(seed=0, cache=options.cache)
        sampler.sample(1)
        proposal = sampler._model.proposal
        print(f"{name}: ESS at a number of steps (processor time of a draw)")
        print("    whole model:", describe(sampler, options.n, (1, 4)), flush=True)
        proposal.flow.network.rescale(0.0)
        print("    no flow map:", describe(sampler, options.n, (1,)), flush=True)
        fit_without_warp(sampler._target(), options.iterations)
        print("    no warp:    ", describe(sampler, options.n, (1, 4, 8)), flush=True)


if __name__ == "__main__":
    main()
