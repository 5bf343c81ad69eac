"""The hydration free energy of alanine dipeptide in implicit water, from one ensemble reweighted to vacuum."""

from pathlib import Path

from openmm import app

from openmmfalcon import FalconSampler

pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
water = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
vacuum = app.ForceField("amber99sbildn.xml").createSystem(pdb.topology)

dissolved = FalconSampler(water, pdb.positions, topology=pdb.topology).sample(100_000)
gaseous = dissolved.reweight(vacuum)
print(gaseous.diagnostics)

# Z is per unit volume, so this is for the same concentration in both phases.
evaporation = gaseous.free_energy_change()
print(f"hydration free energy: {(-evaporation.value).format('%.3f')} ± {evaporation.error.format('%.3f')}")
