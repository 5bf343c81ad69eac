"""Races FalconSampler against its rivals: the processor seconds from a cold start to a given error.

Every repeat is a new process with one thread. Finished repeats are kept in --folder, so the same command resumes, and
a larger --repeats adds to them. The table covers all that the folder holds, so delete a method's files after
changing it or --seconds.
"""

import argparse
import importlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from rival_problem import Problem
from rival_table import print_results

METHODS = {
    "falcon": "rival_falcon",
    "plain": "rival_dynamics",
    "metadynamics": "rival_dynamics",
    "replica_exchange": "rival_dynamics",
    "spline_flow": "rival_flow",
    "torsion_jumps": "rival_jumps",
}
_CAP = 3600.0


def _repeat(method: str, problem: Problem, seconds: float, seed: int, path: Path) -> None:
    started = time.process_time()
    result = getattr(importlib.import_module(METHODS[method]), method)(problem, seconds, seed)
    np.savez(path.with_suffix(".part.npz"), **{"seconds": time.process_time() - started} | result)
    path.with_suffix(".part.npz").replace(path)
    print(f"{path.stem}: {time.process_time() - started:.0f} s", flush=True)


def main() -> None:
    # Imported here, so that a repeat's process loads only what its method needs.
    from rival_problems import PROBLEMS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--seconds", type=float, help="for each repeat of a rival (default: an hour over all repeats)")
    parser.add_argument("--jobs", type=int, default=1, help="repeats at a time; at most one for each idle core")
    parser.add_argument("--folder", type=Path, default=Path("rivals"))
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENMM_CPU_THREADS="1")
    options.folder.mkdir(parents=True, exist_ok=True)
    problems = {name: PROBLEMS[name]() for name in options.names}
    seconds = options.seconds or _CAP / options.repeats
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        repeats = [
            pool.submit(_repeat, method, problem, seconds, seed, path)
            for seed in range(options.repeats)
            for name, problem in problems.items()
            for method in options.methods
            if not (path := options.folder / f"{name}.{method}.{seed}.npz").exists()
        ]
        for repeat in repeats:
            repeat.result()
    print_results(options.folder, problems, list(METHODS))


if __name__ == "__main__":
    main()
