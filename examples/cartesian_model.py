"""Train the FALCON paper's Cartesian model on a flexible water molecule, and compare it with the default one.

An argument sets the number of training iterations.
"""

import sys

from openmm import app

from openmmfalcon import Cartesian, FalconSampler

topology = app.Topology()
residue = topology.addResidue("HOH", topology.addChain())
oxygen = topology.addAtom("O", app.element.oxygen, residue)
for name in ("H1", "H2"):
    topology.addBond(oxygen, topology.addAtom(name, app.element.hydrogen, residue))
# The Cartesian model moves every atom freely, so the System may have no constraints.
system = app.ForceField("tip3p.xml").createSystem(topology, rigidWater=False)

cartesian = Cartesian(iterations=int(sys.argv[1])) if len(sys.argv) > 1 else "cartesian"
for name, architecture in (("internal", "internal"), ("cartesian", cartesian)):
    sampler = FalconSampler(system, topology=topology, architecture=architecture, seed=0)
    ensemble = sampler.sample(4000)
    print(f"{name}: F = {ensemble.free_energy()}, ESS {ensemble.ess_fraction:.2f}")
sampler.save("water.safetensors")  # for FalconSampler(system, model="water.safetensors")
