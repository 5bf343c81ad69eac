"""Case folders, and the reference answers that go with them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openmm
from openmm import app
from reference import run_reference

SYSTEM_FILE, START_FILE = "system.xml", "start.pdb"


@dataclass(frozen=True)
class Case:
    """A folder with a serialized System and a start structure, at a temperature in kelvin."""

    folder: Path
    temperature: float

    def load(self) -> tuple[openmm.System, app.PDBFile]:
        system = openmm.XmlSerializer.deserialize((self.folder / SYSTEM_FILE).read_text())
        return system, app.PDBFile(str(self.folder / START_FILE))

    def given_reference(self) -> dict[str, Any] | None:
        """This case's entry in the references.json beside its folder."""
        path = self.folder.parent / "references.json"
        return json.loads(path.read_text()).get(self.folder.name) if path.exists() else None

    def own_reference(self, store: Path, seconds: float | None) -> dict[str, Any] | None:
        """A run by OpenMM alone, of at least `seconds`, which is kept in `store` and reused.

        Without `seconds` any stored run serves, and a new one gets a time that suits its size: none beyond 40 atoms.
        """
        inputs = b"".join((self.folder / name).read_bytes() for name in (SYSTEM_FILE, START_FILE))
        path = store / f"{self.folder.name}-{self.temperature:g}K-{hashlib.sha256(inputs).hexdigest()[:8]}.json"
        if path.exists() and (stored := json.loads(path.read_text()))["seconds"] >= (seconds or 0):
            return stored
        system, structure = self.load()
        if seconds is None:
            atoms = system.getNumParticles()
            seconds = 20 if atoms <= 24 else 60 if atoms <= 40 else 0
        if not seconds:
            return None
        reference = run_reference(system, structure, self.temperature, seconds) | {"seconds": seconds}
        store.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(reference, indent=1))
        unfinished.replace(path)
        return reference


def case_names(folder: Path) -> list[str]:
    """The cases in `folder`, with the smallest start structure first."""
    starts = [start for start in folder.glob(f"*/{START_FILE}") if start.with_name(SYSTEM_FILE).exists()]
    return [start.parent.name for start in sorted(starts, key=lambda start: (start.stat().st_size, start))]
