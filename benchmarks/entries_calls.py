"""The Python calls that `entries.py` times."""

import copy
import io
import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mdtraj
import numpy as np
import openmm
import torch
from alanines import Peptide, basin_free_energies

from openmmfalcon import BatchedEnergy, Ensemble, Estimate, FalconSampler, plots
from openmmfalcon.io.scripting import without_deprecation_warnings


class Entry(NamedTuple):
    """A call that is timed for n from `least` to `most`, in the last of so many `runs`."""

    call: Callable[[], Any]
    most: float = math.inf
    least: int = 10_000
    runs: int = 1


class Calls:
    """One molecule with a trained model. Files go to `folder`."""

    def __init__(self, peptide: Peptide, folder: Path) -> None:
        self._peptide, self._folder = peptide, folder
        self._model, self._export = folder / "model.safetensors", folder / "model.pt"
        self.sampler = peptide.sampler(seed=0)
        self.sampler.export(self._export)
        with without_deprecation_warnings():
            self._module = torch.jit.load(self._export)
        self._imported = FalconSampler.from_torchscript(peptide.system, self._export)
        self._energy = BatchedEnergy(peptide.system)
        platform = openmm.Platform.getPlatformByName("Reference")
        self._context = openmm.Context(peptide.system, openmm.VerletIntegrator(0.001), platform)
        # The same energies from another System, which `reweight` has to score anew.
        self._other = copy.deepcopy(peptide.system)
        self._other.addForce(openmm.HarmonicBondForce())

    def of_fixed_size(self) -> dict[str, Callable[[], Any]]:
        peptide, sampler = self._peptide, self.sampler
        return {
            "`FalconSampler(...)`, untrained": lambda: peptide.sampler(cache=False),
            "`FalconSampler(...)`, cache hit": lambda: peptide.sampler(seed=0),
            "cache hit and `sample(1000)`": lambda: peptide.sampler(seed=0).sample(1000),
            "cache hit and `summary`": lambda: peptide.sampler(seed=0).summary(),
            "`FalconSampler.save`": lambda: sampler.save(self._model),
            "`FalconSampler(model=...)`": lambda: peptide.sampler(model=self._model),
            "`export`": lambda: sampler.export(self._export),
            "`from_torchscript`": lambda: FalconSampler.from_torchscript(peptide.system, self._export),
            "`BatchedEnergy(...)` and one energy": lambda: BatchedEnergy(peptide.system).energies([peptide.positions]),
        }

    def of_sampler(self, ensemble: Ensemble) -> dict[str, Entry]:
        """Calls that make or score as many draws as `ensemble` has."""
        sampler, n = self.sampler, len(ensemble)

        def from_noise() -> Any:
            return self._module(torch.randn(n, self._module.n_noise, generator=torch.Generator().manual_seed(0)))

        def basins(part: Ensemble) -> Estimate:
            return Estimate(*basin_free_energies(part))

        def to_the_same_precision() -> Ensemble:
            # sample_until aims a little past its goal, so this takes about n draws.
            return sampler.sample_until(basins, 1.14 * basins(ensemble).error.max(), refine=False)

        return {
            "`sample(n, refine=True)`, SMC": Entry(lambda: sampler.sample(n, refine=True), 100_000, 1),
            "`batches(n)`": Entry(lambda: deque(sampler.batches(n, refine=False), maxlen=0), 1_000_000, 1),
            "`sample_until`, about n draws": Entry(to_the_same_precision, 1_000_000, 100_000),
            "`bias_force(draws=n)`": Entry(lambda: sampler.bias_force(draws=n), 100_000),
            "`sample(n)` from TorchScript": Entry(lambda: self._imported.sample(n, refine=False), 100_000, 1),
            # TorchScript compiles during its first two calls.
            "the exported module": Entry(from_noise, 100_000, 1, runs=2),
            "`BatchedEnergy.energies`": Entry(lambda: self._energy.energies(ensemble.positions), 1_000_000, 1),
            "`BatchedEnergy.forces`": Entry(lambda: self._energy.forces(ensemble.positions), 1_000_000, 1),
        }

    def of_ensemble(self, ensemble: Ensemble) -> dict[str, Entry]:
        n, energies, file = len(ensemble), ensemble.potential_energies, self._folder / "ensemble.safetensors"
        frames = ensemble.to_mdtraj()
        phi, psi = (angles(frames)[1][:, -1] for angles in (mdtraj.compute_phi, mdtraj.compute_psi))
        left, cosine, sine, one_more = phi > 0, np.cos(psi), np.sin(psi), self.sampler.sample(1, refine=False)

        def trajectory(suffix: str, most: int) -> Entry:
            return Entry(lambda: ensemble.write_trajectory(self._folder / f"frames.{suffix}"), most, 1)

        def copying(call: Callable[[], Any]) -> Entry:
            # A virtual machine's first use of a page of memory can cost far more than the copy.
            return Entry(call, least=1, runs=2)

        def plot(draw: Callable[[Ensemble], Any]) -> Entry:
            return Entry(lambda: draw(ensemble).figure.savefig(io.BytesIO()))

        return {
            # A copy has not yet judged its weights.
            "`diagnostics`": Entry(lambda: ensemble._offspring(ensemble._contents).diagnostics, least=1),
            "`average` of numbers": Entry(lambda: ensemble.average(energies)),
            "`average` of a mask": Entry(lambda: ensemble.average(left)),
            "`free_energy_difference`": Entry(lambda: ensemble.free_energy_difference(~left, left)),
            "`free_energy`": Entry(ensemble.free_energy),
            "`derive`, of two averages": Entry(lambda: ensemble.derive(np.hypot, cosine, sine)),
            "`free_energy_surface(φ)`": Entry(lambda: ensemble.free_energy_surface(phi, periodic=True)),
            "`free_energy_surface(φ, ψ)`": Entry(lambda: ensemble.free_energy_surface(phi, psi, periodic=True)),
            "`conformers`": Entry(ensemble.conformers),
            "`plots.ramachandran`": plot(plots.ramachandran),
            "`plots.energy_histogram`": plot(plots.energy_histogram),
            "`plots.convergence`": plot(plots.convergence),
            "`reweight` by 10 K": Entry(lambda: ensemble.reweight(temperature=self._peptide.temperature + 10)),
            "`reweight` to another System": Entry(lambda: ensemble.reweight(self._other), 1_000_000),
            "`resample(n)`": copying(lambda: ensemble.resample(n)),
            "`seed`": Entry(lambda: ensemble.seed(self._context), least=1),
            "`seeds(100)`": Entry(lambda: ensemble.seeds(self._context, 100), least=1),
            "`merge`": copying(lambda: Ensemble.merge([ensemble, one_more])),
            "`to_mdtraj`": copying(ensemble.to_mdtraj),
            "`Ensemble.save`": Entry(lambda: ensemble.save(file), least=1),
            "`Ensemble.load`": copying(lambda: Ensemble.load(file)),
            "`write_trajectory`, DCD": trajectory("dcd", 1_000_000),
            "`write_trajectory`, XTC": trajectory("xtc", 1_000_000),
            "`write_trajectory`, PDB": trajectory("pdb", 100_000),
        }
