"""Learn alanine dipeptide's barriers in implicit solvent, flatten them in a box of water, and undo the bias.

Usage: python biased_dynamics.py [picoseconds]. A converged population takes several thousand.
"""

import sys
from pathlib import Path

import mdtraj
import openmm
from openmm import app, unit

from openmmfalcon import FalconSampler

picoseconds = float(sys.argv[1]) if len(sys.argv) > 1 else 200
pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
implicit = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
sampler = FalconSampler(implicit, pdb.positions, topology=pdb.topology)

force_field = app.ForceField("amber99sbildn.xml", "tip3p.xml")
box = app.Modeller(pdb.topology, pdb.positions)
box.addSolvent(force_field, boxSize=[2.2, 2.2, 2.2])
system = force_field.createSystem(box.topology, app.PME, 0.9 * unit.nanometer, constraints=app.HBonds)

force = sampler.bias_force(topology=box.topology)  # On the slowest torsions.
system.addForce(force)
force.bias.save("bias.json")  # TorsionBias.load reads it, for an analysis in another script.
print(force.bias)

simulation = app.Simulation(box.topology, system, openmm.LangevinMiddleIntegrator(300, 1, 0.002))
simulation.context.setPositions(box.positions)
simulation.minimizeEnergy(maxIterations=20)
simulation.context.setVelocitiesToTemperature(300)
simulation.reporters.append(app.DCDReporter("biased.dcd", 50))
simulation.step(round(500 * picoseconds))
simulation.reporters.clear()  # Closes the file.

frames = mdtraj.load("biased.dcd", top=mdtraj.Topology.from_openmm(box.topology))
frames = frames[len(frames) // 10 :]  # The water needs time to settle.
weights = force.bias.unbiasing_weights(frames)
phi = mdtraj.compute_phi(frames)[1][:, 0]
left = (phi > 0) & (phi < 2.3)
print(f"share of the frames with phi > 0: {left.mean():.3f}")
print(f"with the bias undone:             {weights @ left:.3f}")
