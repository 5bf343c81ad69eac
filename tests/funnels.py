"""A chain of beads with a basin that one System never visits and another favours, and its exact answers."""

import math

import numpy as np
import openmm
from exact import KT, angle_integral, bond_integral
from molecules import chain

SURFACE = "wall * (2 + cos(a) + cos(b)) - depth * exp(sharpness * (cos(a) + cos(b) - 2))"
DEFAULTS = {"wall": 15.0, "depth": 0.0, "sharpness": 2.0}


def beads(stiffness=5e4, **parameters):
    """Five beads whose torsions a and b have a wall round (0, 0), 24 kT high by default, and a funnel in its middle."""
    system, _, positions = chain(5, barrier=0, stiffness=stiffness)
    force = openmm.CustomCompoundBondForce(5, f"{SURFACE}; a = dihedral(p1, p2, p3, p4); b = dihedral(p2, p3, p4, p5)")
    for name, value in (DEFAULTS | parameters).items():
        force.addGlobalParameter(name, value)
    force.addBond(range(5))
    system.addForce(force)
    return system, positions


def exact(kt=KT, stiffness=5e4, **parameters):
    """F in kJ/mol, and the population of |a| < 90°."""
    a, b = np.meshgrid(*[(np.arange(800) + 0.5) * math.tau / 800 - math.pi] * 2)
    density = np.exp(-eval(SURFACE, {"cos": np.cos, "exp": np.exp, "a": a, "b": b} | DEFAULTS | parameters) / kt)
    stiff = 8 * math.pi**2 * bond_integral(stiffness=stiffness, kt=kt) ** 4 * angle_integral(kt=kt) ** 3
    return -kt * math.log(stiff * density.mean() * math.tau**2), density[abs(a) < math.pi / 2].sum() / density.sum()
