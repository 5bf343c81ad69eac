"""The FALCON paper's four alanine peptides, and capped chains of any length, built here."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import mdtraj
import numpy as np
import openmm
from case_files import START_FILE, SYSTEM_FILE, Case
from openmm import app, unit
from reference import GAS_CONSTANT
from reference_chain import LEFT_HANDED
from reference_peptide import Reference, extend

from openmmfalcon import Ensemble, FalconSampler

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from molecules import peptide

PAPER = ("ace_ala_nme", "ala3", "ace_ala3_nme", "ala6")
NAMES_HELP = f"ace_alaN_nme or alaN; the paper's are {', '.join(PAPER)}"


class Peptide(NamedTuple):
    system: openmm.System
    topology: app.Topology
    positions: np.ndarray
    temperature: float

    @classmethod
    def named(cls, name: str) -> "Peptide":
        """With the paper's settings for capped chains, and for zwitterions."""
        match = re.fullmatch(r"(ace_)?ala([1-9]\d*)?(?(1)_nme)", name)
        if match is None:
            raise SystemExit(f"There is no peptide {name!r}. Name {NAMES_HELP}.")
        chain = " ".join(["ALA"] * int(match[2] or 1))
        if match[1]:
            return cls(*peptide(f"ACE {chain} NME"), 300.0)
        cutoff = {"nonbondedMethod": app.CutoffNonPeriodic, "nonbondedCutoff": 2 * unit.nanometer}
        return cls(*peptide(chain, ("amber14-all.xml", "implicit/obc1.xml"), **cutoff), 310.0)

    def sampler(self, **options: Any) -> FalconSampler:
        return FalconSampler(
            self.system, self.positions, topology=self.topology, temperature=self.temperature, **options
        )

    @property
    def kt(self) -> float:
        return GAS_CONSTANT * self.temperature

    def reference(self, folder: Path, seconds: float | None = None, seed: int = 0) -> Reference:
        """The run by OpenMM alone in `folder`, started or extended to `seconds`. The default suits the size."""
        case, serialized = Case(folder, self.temperature), openmm.XmlSerializer.serialize(self.system)
        if not (folder / SYSTEM_FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            app.PDBFile.writeFile(self.topology, self.positions * unit.nanometer, str(folder / START_FILE))
            (folder / SYSTEM_FILE).write_text(serialized)
        elif openmm.XmlSerializer.serialize(case.load()[0]) != serialized:
            raise SystemExit(f"The run in {folder} is of another System. Name another folder, or delete that one.")
        extend(case, len(self.positions) ** 3 / 200 if seconds is None else seconds, seed)
        return Reference.read(case)


def left_handed(ensemble: Ensemble) -> np.ndarray:
    """(residues, n): whether each φ is between 0° and 132°."""
    phi = np.degrees(mdtraj.compute_phi(ensemble.to_mdtraj())[1].T)
    return (phi > LEFT_HANDED[0]) & (phi < LEFT_HANDED[1])


def basin_free_energies(ensemble: Ensemble) -> np.ndarray:
    """(2, residues): the free energy of each residue's φ > 0 basin in kT, and its error."""
    kt = unit.MOLAR_GAS_CONSTANT_R * ensemble.temperature
    estimates = [ensemble.free_energy_difference(~left, left) for left in left_handed(ensemble)]
    return np.array([[each.value / kt, each.error / kt] for each in estimates]).T
