"""The free energy of alanine dipeptide's rare left-handed basin, and an MD run started from an equilibrium draw."""

from pathlib import Path

import mdtraj
import openmm
from openmm import app, unit

from openmmfalcon import FalconSampler

pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
integrator = openmm.LangevinMiddleIntegrator(300 * unit.kelvin, 1 / unit.picosecond, 1 * unit.femtosecond)
simulation = app.Simulation(pdb.topology, system, integrator)
simulation.context.setPositions(pdb.positions)

ensemble = FalconSampler(simulation).sample(100_000)
print(ensemble.diagnostics)

phi = mdtraj.compute_phi(ensemble.to_mdtraj())[1][:, 0]
left = (phi > 0) & (phi < 2.3)
print("population of phi > 0: ", ensemble.average(left))
print("its free energy:       ", ensemble.free_energy_difference(~left, left))
print("mean potential energy: ", ensemble.average(ensemble.potential_energies))

ensemble.seed(simulation)
simulation.step(1000)
print("energy after 1 ps of MD:", simulation.context.getState(getEnergy=True).getPotentialEnergy().format("%.1f"))
