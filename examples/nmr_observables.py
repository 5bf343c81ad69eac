"""Alanine dipeptide's backbone J-couplings and NOE distances, with their statistical errors.

Usage: python nmr_observables.py [draws]
"""

import sys
from pathlib import Path

import mdtraj
import numpy as np
from openmm import app, unit

from openmmfalcon import FalconSampler

# J = A cos²θ + B cos θ + C in Hz, with θ = φ + offset. From Vögeli, Ying, Grishaev and Bax, J. Am. Chem. Soc. 129,
# 9377 (2007), as tabulated in MDTraj. The curves themselves are uncertain by 0.2 to 0.4 Hz, far more than the sampling.
KARPLUS = {
    "3J(HN,HA)": (8.40, -1.36, 0.33, -60),
    "3J(HN,C')": (4.36, -1.08, -0.01, 180),
    "3J(HN,CB)": (3.71, -0.59, 0.08, 60),
}

draws = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
ensemble = FalconSampler(system, pdb.positions, topology=pdb.topology).sample(draws)
frames = ensemble.to_mdtraj()

phi = mdtraj.compute_phi(frames)[1][:, 0]
for name, (a, b, c, offset) in KARPLUS.items():
    cosine = np.cos(phi + np.radians(offset))
    print(f"{name}: {ensemble.average(a * cosine**2 + b * cosine + c)} Hz")

alpha = frames.topology.select("resname ALA and name HA")[0]
amides = frames.topology.select("name H and (resname ALA or resname NME)")
own, following = (mdtraj.compute_distances(frames, [[alpha, amide]])[:, 0] * unit.nanometer for amide in amides)

# An NOE goes as the average of r⁻⁶, so the distance that it reports is a function of an average.
print("NOE distance HA(i)-HN(i):  ", ensemble.derive(lambda mean: mean ** (-1 / 6), own**-6))
print("NOE distance HA(i)-HN(i+1):", ensemble.derive(lambda mean: mean ** (-1 / 6), following**-6))
# Both come from the same draws, and the error of their ratio keeps that correlation.
print("ratio of the two NOEs:     ", ensemble.derive(lambda a, b: a / b, following**-6, own**-6))
