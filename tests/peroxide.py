"""Hydrogen peroxide with made-up parameters, in every input format of the command, and its answers by formula."""

import math
import shutil
from pathlib import Path

import numpy as np
import openmm
from exact import KT
from openmm import app

FOLDER = Path(__file__).parent / "data" / "peroxide"
FORMATS = {"amber": "prmtop inpcrd", "gromacs": "top gro itp", "charmm": "psf crd prm", "system": "xml pdb"}
BONDS = ((0.096, 418400), (0.147, 251040), (0.096, 418400))


def write(folder, form, name="peroxide"):
    """Returns the files that the command takes, which leave out the included one."""
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for suffix in FORMATS[form].split():
        file = folder / f"{'peroxide' if suffix == 'itp' else name}.{suffix}"
        if suffix == "xml":
            system = app.AmberPrmtopFile(str(FOLDER / "peroxide.prmtop")).createSystem()
            file.write_text(openmm.XmlSerializer.serialize(system))
        else:
            shutil.copy(FOLDER / f"peroxide.{suffix}", file)
        files += [file] * (suffix != "itp")
    return files


def energy(lengths, angles, torsion):
    """In kJ/mol, from three bond lengths, two angles and the torsion."""
    (a, b, c), (first, second) = lengths, angles
    along, near, far = b - a * np.cos(first) - c * np.cos(second), a * np.sin(first), c * np.sin(second)
    distance = np.sqrt(along**2 + near**2 + far**2 - 2 * near * far * np.cos(torsion))
    bonds = sum(k / 2 * (length - rest) ** 2 for length, (rest, k) in zip(lengths, BONDS, strict=True))
    bends = sum(418.4 / 2 * (angle - math.radians(100)) ** 2 for angle in angles)
    return bonds + bends + 4.184 * (1 + np.cos(2 * torsion)) + 138.935456 * 0.4**2 / distance


def start_energy():
    bonds = np.diff([(-0.025, 0.095, 0.005), (0, 0, 0), (0.15, 0, 0), (0.17, -0.035, 0.09)], axis=0)
    lengths = np.linalg.norm(bonds, axis=1)
    angles = [math.acos(-bonds[i] @ bonds[i + 1] / lengths[i] / lengths[i + 1]) for i in (0, 1)]
    near, far = -bonds[0, 1:], bonds[2, 1:]
    return energy(lengths, angles, math.acos(near @ far / np.linalg.norm(near) / np.linalg.norm(far)))


def free_energy(kt=KT):
    """−kT ln Z, by Gauss–Hermite quadrature in the five stiff coordinates and a uniform grid in the torsion."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(7)
    springs = [*BONDS, *[(math.radians(100), 418.4)] * 2]
    points = [rest + nodes * math.sqrt(kt / k) for rest, k in springs]
    sizes = [weights * np.exp(nodes**2 / 2) * math.sqrt(kt / k) for _, k in springs]
    a, b, c, first, second, torsion = np.ix_(*points, np.arange(32) * math.tau / 32)
    volume = math.prod(np.ix_(*sizes, np.full(32, math.tau / 32))) * (a * b * c) ** 2 * np.sin(first) * np.sin(second)
    return -kt * math.log(8 * math.pi**2 * (volume * np.exp(-energy((a, b, c), (first, second), torsion) / kt)).sum())
