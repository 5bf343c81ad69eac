"""Measures a CUDA GPU against three goals, and exits with status 1 if it misses one.

kernels    Energies are within 0.01 kJ/mol of a double-precision CUDA Context's, and at least 100 times as fast as
           a Python loop over a single-precision one. That speed is BatchedEnergy's from NumPy arrays, copies and
           audit included; "on device" is from a tensor that is already there.
sampling   The default model of alanine dipeptide gives at least 2 million effective samples a second.
dit        The paper's full network trains on that molecule for the given time, and can be sampled.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import openmm
import torch
from alanines import PAPER, Peptide
from energies import loop, thermal_frames
from openmm import unit
from peptides import describe_ess

from openmmfalcon import BatchedEnergy, FalconError
from openmmfalcon.energy.devices import resolve_device

LARGEST_ERROR, LEAST_RATIO, LEAST_RATE = 0.01, 100, 2e6


def seconds(work: Callable[[], object]) -> float:
    """The best of three by the wall clock. Everything timed here ends by copying its result from the GPU."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def cuda_context(system: openmm.System, device: torch.device, precision: str) -> openmm.Context:
    properties = {"DeviceIndex": str(device.index), "Precision": precision}
    return openmm.Context(system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatformByName("CUDA"), properties)


def kernels(device: torch.device, options: argparse.Namespace) -> bool:
    print(f"{'µs each':14}{'atoms':>6}{'error':>9}{'loop':>8}{'batched':>9}{'on device':>11}{'ratio':>8}")
    met = True
    for name in PAPER:
        system, _, start, _ = Peptide.named(name)
        frames = thermal_frames(system, start)
        batch = np.resize(frames, (options.batch, *start.shape))
        batched = BatchedEnergy(system, device=device)
        exact = [each / unit.kilojoule_per_mole for each in loop(cuda_context(system, device, "double"), frames)]
        error = np.abs(batched.energies(frames) / unit.kilojoule_per_mole - exact).max()
        looped = 1e6 * seconds(partial(loop, cuda_context(system, device, "single"), frames)) / len(frames)
        ours, resident = (
            1e6 * seconds(partial(batched.energies, given)) / len(batch)
            for given in (batch, torch.tensor(batch, device=device))
        )
        print(f"{name:14}{len(start):6}{error:9.5f}{looped:8.1f}{ours:9.3f}{resident:11.3f}{looped / ours:7.0f}x")
        met &= error <= LARGEST_ERROR and looped / ours >= LEAST_RATIO and "CUDA kernels" in repr(batched)
    return met


def sampling(device: torch.device, options: argparse.Namespace) -> bool:
    began = time.perf_counter()
    sampler = Peptide.named(PAPER[0]).sampler(seed=0, cache=False, device=device)
    sampler.sample(1000)
    print(f"trained and checked in {time.perf_counter() - began:.0f} s\n{sampler.summary()}")
    fractions = []
    rate = options.n / seconds(lambda: fractions.append(sampler.sample(options.n).ess_fraction))
    ess = np.median(fractions)
    print(f"{rate:,.0f} draws/s at an ESS of {ess:.3f}: {rate * ess:,.0f} effective samples/s")
    return rate * ess >= LEAST_RATE


def dit(device: torch.device, options: argparse.Namespace) -> bool:
    sampler = Peptide.named(PAPER[0]).sampler(seed=0, cache=False, device=device, architecture="cartesian")
    print(sampler.train(time_limit=options.seconds).summary())
    if options.save:
        sampler.save(options.save)
    sampler.sample(1)  # includes the coverage check
    print(describe_ess(sampler, options.dit_draws))
    return True


def main() -> None:
    parts = {part.__name__: part for part in (kernels, sampling, dit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--device", default="cuda", help="such as cuda:1 (default: %(default)s)")
    parser.add_argument("--batch", type=int, default=500_000, help="conformations to score (default: %(default)s)")
    parser.add_argument("-n", type=int, default=4_000_000, help="draws of the default model (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=300, help="the DiT's training time (default: %(default)s)")
    parser.add_argument("--dit-draws", type=int, default=10_000, help="for each of its ESSs (default: %(default)s)")
    parser.add_argument("--save", help="a file for the trained DiT")
    options = parser.parse_args()
    try:
        device, _ = resolve_device(options.device, None)
    except FalconError as refusal:
        parser.error(str(refusal))
    if device.type != "cuda":
        parser.error("--device must be a GPU")
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, OpenMM {openmm.__version__}")
    missed = False
    for name in options.only:
        print(f"\n{name}", flush=True)
        try:
            met = parts[name](device, options)
        except FalconError as refusal:
            print(f"refused. {refusal}")
            met = False
        print(f"{name}: goal {'met' if met else 'MISSED'}", flush=True)
        missed |= not met
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
