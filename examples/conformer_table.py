"""A peptide's conformer states, written to conformers.csv, with a structure for each in conformers.pdb.

Usage: python conformer_table.py [draws] [peptide.pdb]
"""

import csv
import sys
from pathlib import Path

from openmm import app

from openmmfalcon import FalconSampler

draws = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
pdb = app.PDBFile(sys.argv[2] if len(sys.argv) > 2 else str(Path(__file__).parent / "structures/proline_dipeptide.pdb"))
system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
ensemble = FalconSampler(system, pdb.positions, topology=pdb.topology).sample(draws)

table = ensemble.conformers()
print(table)

rows = table.rows()
with Path("conformers.csv").open("w", newline="", encoding="utf-8") as file:
    writer = csv.DictWriter(file, rows[0].keys())
    writer.writeheader()
    writer.writerows(rows)
table.to_mdtraj().save("conformers.pdb")

# The labels give masks, here for the mean energy within the first state.
inside = table.labels == 0
energies = ensemble.potential_energies
print("mean energy of state 0:", ensemble.derive(lambda part, p: part / p, energies * inside, inside))
