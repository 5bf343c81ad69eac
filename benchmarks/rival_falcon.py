"""FalconSampler as a user calls it: default settings, no cached model, and `sample_until`."""

import time

import numpy as np
from rival_problem import Problem, Result

from openmmfalcon import Ensemble, Estimate, FalconSampler, UnreliableEstimateError


def falcon(problem: Problem, seconds: float, seed: int) -> Result:
    """It takes as many seconds as it needs. "training" is all that comes before the draws, Python's start included."""
    sampler = problem_sampler(problem, seed, cache=False)
    sampler.sample(1)
    training = time.process_time()

    def estimate(ensemble: Ensemble) -> Estimate:
        found = [ensemble.free_energy_difference(~rows, rows) for rows in problem.inside(ensemble.positions._value)]
        return Estimate(*np.array([[each.value._value, each.error._value] for each in found]).T / problem.kt)

    results = []
    for goal in problem.goals:
        started = time.process_time()
        try:
            ensemble = sampler.sample_until(estimate, goal)
            found, effective = estimate(ensemble), ensemble.ess
        except UnreliableEstimateError:
            found, effective = Estimate(*np.full((2, len(problem.states)), np.nan)), np.nan
        results.append((found.value, found.error, time.process_time() - started))
    values, errors, times = map(np.array, zip(*results, strict=True))
    return {"values": values, "errors": errors, "seconds": times, "training": training, "rate": effective / times[-1]}


def problem_sampler(problem: Problem, seed: int, cache: bool) -> FalconSampler:
    system, topology, positions, temperature = problem[:4]
    return FalconSampler(system, positions, topology=topology, temperature=temperature, seed=seed, cache=cache)
