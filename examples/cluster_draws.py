"""Draws spread over a Dask cluster. Usage: python cluster_draws.py [draws] [workers]"""

import sys
from pathlib import Path

from dask.distributed import Client, LocalCluster
from openmm import app

from openmmfalcon import FalconSampler

# Local workers import this file, and must not run it.
if __name__ == "__main__":
    draws = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    workers = int(sys.argv[2]) if len(sys.argv) > 2 else 2

    pdb = app.PDBFile(str(Path(__file__).parent / "structures" / "alanine_dipeptide.pdb"))
    system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(pdb.topology)
    sampler = FalconSampler(system, pdb.positions, topology=pdb.topology).train()

    # For other machines, put a SLURMCluster from dask-jobqueue here, or give Client a scheduler's address.
    cluster = LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        ensemble = sampler.sample(draws, executor=client)

    print(ensemble)
    print("mean potential energy:", ensemble.average(ensemble.potential_energies))
