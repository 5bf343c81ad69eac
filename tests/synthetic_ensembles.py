"""Weighted draws of a variable x whose target is the standard normal, with Z = 1, so that every answer is exact."""

import itertools

import numpy as np
from openmm import app, unit

from openmmfalcon.ensemble import Ensemble
from openmmfalcon.inference.diagnostics import ModelDiagnostics
from openmmfalcon.inference.weights import Draws

KT = unit.MOLAR_GAS_CONSTANT_R * 300 * unit.kelvin

_streams = itertools.count()


def carbon_chain(count):
    topology = app.Topology()
    residue = topology.addResidue("MOL", topology.addChain())
    atoms = [topology.addAtom(f"C{i}", app.element.carbon, residue) for i in range(count)]
    for pair in itertools.pairwise(atoms):
        topology.addBond(*pair)
    return topology


TWO_ATOMS = carbon_chain(2)


def ensemble_of(x, log_weights, signs=None, families=None, *, positions=None, **options):
    """x is stored as the potential energy, and as a coordinate of the second atom."""
    if positions is None:
        positions = np.zeros((len(x), 2, 3), dtype=np.float32)
        positions[:, 1, 0] = x
    signs = np.ones(len(x), dtype=np.int8) if signs is None else signs.astype(np.int8)
    defaults = {
        "temperature": 300.0,
        "topology": TWO_ATOMS,
        "rng": np.random.default_rng(abs(hash(float(x[0]))) if np.isfinite(x[0]) else 0),
        "origin": "normal",
        "streams": frozenset([str(next(_streams))]),
        "model": ModelDiagnostics(steps=2, refined=families is not None, round_trip_error=0.01, heavy_shares=[0.0] * 5),
    }
    return Ensemble(Draws(positions, x, log_weights, signs, families), **(defaults | options))


def x_of(ensemble):
    return ensemble.potential_energies._value


def noisy(rng, n, ess):
    """Exact draws with log-normal weights."""
    sigma = np.sqrt(-np.log(ess))
    return ensemble_of(rng.normal(size=n), rng.normal(-(sigma**2) / 2, sigma, n))


def gaussian(rng, n, mean=0.0, width=1.0):
    """A normal proposal. A narrow one has a Pareto tail of index 1 − width²."""
    z = rng.normal(size=n)
    x = mean + width * z
    return ensemble_of(x, (z**2 - x**2) / 2 + np.log(width))


def good_with_outliers(rng, n):
    """ESS 0.9, with one weight in 10,000 between 3 and 30 times the mean."""
    log_weights = rng.normal(-(0.28**2) / 2, 0.28, n)
    outliers = rng.random(n) < 1e-4
    log_weights[outliers] = rng.uniform(np.log(3), np.log(30), outliers.sum())
    return ensemble_of(rng.normal(size=n), log_weights - np.log1p(1e-4 * (27 / np.log(10) - 1)))


def pareto(rng, n, index, above=-np.inf):
    """Exact draws, with Pareto weights where x is above a value."""
    x = rng.normal(size=n)
    return ensemble_of(x, np.where(x > above, index * rng.exponential(size=n) + np.log(1 - index), 0.0))


def folded(rng, n):
    """x = z + 0.8 sin 2z, which folds; about 7% of the weight is negative."""
    z = rng.normal(0, 1.5, n)
    x, slope = z + 0.8 * np.sin(2 * z), 1 + 1.6 * np.cos(2 * z)
    return ensemble_of(x, (z**2 / 1.5**2 - x**2) / 2 + np.log(1.5 * np.abs(slope)), np.sign(slope))


def populations(rng, count, size, correlation=0.05, spread=0.3):
    """As from SMC: the members of a population are correlated, and share one noisy estimate of Z."""
    families = np.repeat(np.arange(count), size)
    x = np.sqrt(correlation) * rng.normal(size=count)[families]
    x += np.sqrt(1 - correlation) * rng.normal(size=count * size)
    return ensemble_of(x, rng.normal(-(spread**2) / 2, spread, count)[families], families=families)
