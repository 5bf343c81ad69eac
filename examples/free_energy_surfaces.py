"""Alanine dipeptide's free-energy surfaces, with plots written to the current folder.

Usage: python free_energy_surfaces.py [draws]
"""

import sys
from pathlib import Path

import mdtraj
from openmm import app, unit

from openmmfalcon import FalconSampler, plots

draws = int(sys.argv[1]) if len(sys.argv) > 1 else 500_000
pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
ensemble = FalconSampler(system, pdb.positions, topology=pdb.topology).sample(draws)

frames = ensemble.to_mdtraj()
phi = mdtraj.compute_phi(frames)[1][:, 0]
ends = frames.topology.select("(resname ACE and name O) or (resname NME and name H)")
distance = mdtraj.compute_distances(frames, [ends])[:, 0] * unit.nanometer

profile = ensemble.free_energy_surface(phi, periodic=True)
print(profile)
ax = profile.plot()
ax.set_xlabel("φ (°)")
ax.figure.savefig("phi.png")

surface = ensemble.free_energy_surface(phi, distance, periodic=(True, False))
print(surface)
ax = surface.plot()
ax.set(xlabel="φ (°)", ylabel="O···H distance (nm)")
ax.figure.savefig("phi_and_distance.png")

plots.ramachandran(ensemble).figure.savefig("ramachandran.png")
plots.energy_histogram(ensemble).figure.savefig("energies.png")
plots.convergence(ensemble, phi > 0, label="Population of φ > 0").figure.savefig("convergence.png")
