"""What it costs a free ligand to take its bound conformation: the free energy of restraining its torsions to it.

Alanine dipeptide stands in for the ligand, bound in a left-handed turn. With your own, measure the torsions in the
complex, for instance with mdtraj.compute_dihedrals.
"""

import copy
import math
from pathlib import Path

import openmm
from openmm import app, unit

from openmmfalcon import FalconSampler

pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
atom = {f"{each.residue.name}:{each.name}": each.index for each in pdb.topology.atoms()}
bound_torsions = {("ACE:C", "ALA:N", "ALA:CA", "ALA:C"): 60, ("ALA:N", "ALA:CA", "ALA:C", "NME:N"): 30}

# No force within 30° of the bound value, and a wall beyond. The strain depends on this width, so report it.
walls = openmm.CustomTorsionForce(f"1000 * max(0, {math.cos(math.radians(30))} - cos(theta - bound))^2")
walls.addPerTorsionParameter("bound")
for names, degrees in bound_torsions.items():
    walls.addTorsion(*(atom[name] for name in names), [degrees * unit.degree])
restrained = copy.deepcopy(system)
restrained.addForce(walls)

free = FalconSampler(system, pdb.positions, topology=pdb.topology).sample(100_000)
bound = free.reweight(restrained)
print(f"reweighted {bound.diagnostics.reweighted}, to an ESS of {bound.ess:,.0f}")
print("strain free energy:", bound.free_energy_change())
