"""Export a trained model as one TorchScript file, and use that file with and without openmmfalcon.

Usage: python torchscript_export.py [draws]
"""

import sys
from pathlib import Path

import numpy as np
import openmm
import torch
from openmm import app, unit

from openmmfalcon import FalconSampler

draws = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
FalconSampler(system, pdb.positions, topology=pdb.topology).export("dipeptide.pt")

# This part needs only torch, and something that gives energies.
model = torch.jit.load("dipeptide.pt")
positions, log_q, sign = (part.double().numpy() for part in model(torch.randn(draws, model.n_noise)))
context = openmm.Context(system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatformByName("Reference"))
kt = unit.MOLAR_GAS_CONSTANT_R * 300 * unit.kelvin
u = np.full(draws, np.inf)
for row in np.flatnonzero(np.isfinite(log_q)):  # The others have weight zero, and still count in the mean.
    context.setPositions(positions[row])
    u[row] = context.getState(getEnergy=True).getPotentialEnergy() / kt
log_w = -u - log_q
log_z = log_w.max() + np.log(np.mean(sign * np.exp(log_w - log_w.max())))
print(f"free energy in kJ/mol, from the file alone: {(-kt * log_z).value_in_unit(unit.kilojoule_per_mole):.3f}")

# With the package, the same file gives error bars and diagnostics.
ensemble = FalconSampler.from_torchscript(system, "dipeptide.pt").sample(draws)
print(f"and through from_torchscript: {ensemble.free_energy().value.value_in_unit(unit.kilojoule_per_mole):.3f}")
