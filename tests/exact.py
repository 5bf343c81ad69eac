"""Exact answers for chains of beads, and the comparison with an estimate."""

import math

import mdtraj
import numpy as np
from openmm import unit
from scipy.integrate import quad

KT = (unit.MOLAR_GAS_CONSTANT_R * 300 * unit.kelvin).value_in_unit(unit.kilojoule_per_mole)


def assert_agrees(estimate, expected, largest_error, expected_error=0.0):
    """Within four combined standard errors, with an error bar small enough for that to mean something."""
    value, error = (x._value if unit.is_quantity(x) else x for x in (estimate.value, estimate.error))
    assert 0 < error <= largest_error, error
    assert abs(value - expected) <= 4 * math.hypot(error, expected_error), (value, error, expected)


def assert_same(a, b, largest_error):
    value, error = (x._value if unit.is_quantity(x) else x for x in (b.value, b.error))
    assert error <= largest_error
    assert_agrees(a, value, largest_error, error)


def degrees(ensemble, atoms):
    """A dihedral of every draw."""
    return np.degrees(mdtraj.compute_dihedrals(ensemble.to_mdtraj(), [atoms])[:, 0])


def bond_integral(length=0.2, stiffness=5e4, kt=KT):
    return quad(lambda r: r**2 * math.exp(-stiffness * (r - length) ** 2 / 2 / kt), 0, 2 * length, points=[length])[0]


def angle_integral(angle=1.9, stiffness=100.0, kt=KT):
    return quad(lambda a: math.sin(a) * math.exp(-stiffness * (a - angle) ** 2 / 2 / kt), 0, math.pi)[0]


def chain_free_energy(n, barrier=4.0, kt=KT):
    """−kT ln Z of `molecules.chain(n)`, whose integral is a product."""
    torsion = quad(lambda phi: math.exp(-barrier / 2 * (1 + math.cos(3 * phi)) / kt), -math.pi, math.pi)[0]
    z = 8 * math.pi**2 * bond_integral(kt=kt) ** (n - 1) * angle_integral(kt=kt) ** (n - 2) * torsion ** (n - 3)
    return -kt * math.log(z)
