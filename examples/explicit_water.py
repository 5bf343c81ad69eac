"""Start runs in explicit water from diverse, plausible conformations drawn in implicit water.

The weights do not carry over: explicit water is another System, with other populations. The draws are good places to
start, but averages must come from the runs themselves, once they have equilibrated.

Usage: python explicit_water.py [runs] [steps]
"""

import sys
from pathlib import Path

import openmm
from openmm import app, unit

from openmmfalcon import FalconSampler

runs, steps = map(int, sys.argv[1:] or (4, 5000))
pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
implicit = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
ensemble = FalconSampler(implicit, pdb.positions, topology=pdb.topology).sample(10_000)

forcefield = app.ForceField("amber99sbildn.xml", "tip3p.xml")
starts = ensemble.resample(runs)
for run in range(runs):
    modeller = app.Modeller(pdb.topology, starts.positions[run])
    modeller.addSolvent(forcefield, boxSize=openmm.Vec3(2.2, 2.2, 2.2) * unit.nanometer)
    system = forcefield.createSystem(modeller.topology, app.PME, 0.9 * unit.nanometer, app.HBonds)
    system.addForce(openmm.MonteCarloBarostat(1 * unit.bar, ensemble.temperature))
    integrator = openmm.LangevinMiddleIntegrator(ensemble.temperature, 1 / unit.picosecond, 2 * unit.femtoseconds)
    simulation = app.Simulation(modeller.topology, system, integrator)
    simulation.context.setPositions(modeller.positions)
    simulation.minimizeEnergy(maxIterations=50)
    simulation.context.setVelocitiesToTemperature(ensemble.temperature)
    simulation.step(steps)

    state = simulation.context.getState(getPositions=True, getEnergy=True)
    modeller.topology.setPeriodicBoxVectors(state.getPeriodicBoxVectors())
    app.PDBFile.writeFile(modeller.topology, state.getPositions(), f"solvated_{run}.pdb")
    print(f"solvated_{run}.pdb: {system.getNumParticles()} atoms, {state.getPotentialEnergy().format('%.0f')}")
print("The weights do not carry over to explicit water: equilibrate each run, and take averages from the runs.")
