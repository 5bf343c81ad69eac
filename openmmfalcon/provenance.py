"""Where an ensemble came from: enough about its System and molecule to reweight it, also after a trip to a file."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import openmm
import torch

from openmmfalcon.io.openmm_objects import harmless_xml, system_from_xml
from openmmfalcon.molecule.graph import Pair
from openmmfalcon.molecule.held import HeldCentre, HeldConfiguration, HeldTorsion
from openmmfalcon.molecule.labels import Labels
from openmmfalcon.molecule.molecule import Molecule
from openmmfalcon.molecule.options import Dihedral
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.version import __version__


@dataclass(frozen=True, eq=False)
class Provenance:
    """The target of an ensemble, apart from its temperature.

    Attributes:
        system: The System, or its XML as read from a file, or None where a file could not hold it.
        fingerprint, parameters: As in `Snapshot`.
        identity, elements, masses, bonds, constraints, held, hold, free: As in `Molecule`.
        start: (N, 3) in nm, a sound structure in the held configuration.
        versions: Of the packages that made the draws.
    """

    system: openmm.System | str | None = field(repr=False)
    fingerprint: str | None
    parameters: dict[str, float]
    identity: str
    elements: tuple[str | None, ...]
    masses: np.ndarray
    bonds: tuple[Pair, ...]
    constraints: dict[Pair, float]
    held: HeldConfiguration
    hold: tuple[Dihedral, ...]
    free: tuple[Dihedral, ...]
    start: np.ndarray
    versions: dict[str, str]

    @classmethod
    def of(cls, snapshot: Snapshot, molecule: Molecule) -> "Provenance":
        return cls(
            system=snapshot.system,
            fingerprint=snapshot.fingerprint,
            parameters=snapshot.parameters,
            identity=molecule.identity,
            elements=molecule.elements,
            masses=molecule.masses,
            bonds=molecule.bonds,
            constraints=molecule.constraints,
            held=molecule.held,
            hold=molecule.hold,
            free=molecule.free,
            start=molecule.positions,
            versions={
                "openmmfalcon": __version__,
                "openmm": openmm.__version__,
                "torch": str(torch.__version__),
                "numpy": np.__version__,
            },
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Provenance":
        centres = (HeldCentre(**each | {"neighbours": tuple(each["neighbours"])}) for each in stored["held"]["centres"])
        torsions = (HeldTorsion(**each | {"atoms": tuple(each["atoms"])}) for each in stored["held"]["torsions"])
        converted: dict[str, Any] = {
            "elements": tuple(stored["elements"]),
            "masses": np.array(stored["masses"]),
            "bonds": tuple(map(tuple, stored["bonds"])),
            "constraints": {(i, j): length for i, j, length in stored["constraints"]},
            "held": HeldConfiguration(tuple(centres), tuple(torsions)),
            "hold": tuple(map(tuple, stored["hold"])),
            "free": tuple(map(tuple, stored["free"])),
            "start": np.array(stored["start"]),
        }
        return cls(**stored | converted)

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "system": harmless_xml(self.system) if isinstance(self.system, openmm.System) else self.system,
            "masses": self.masses.tolist(),
            "constraints": [[*ends, length] for ends, length in self.constraints.items()],
            "held": asdict(self.held),
            "start": self.start.tolist(),
        }

    def describe(self, topology: openmm.app.Topology) -> dict[str, Any]:
        """The parts that a person may want to read."""
        return {
            "versions": dict(self.versions),
            "fingerprint": self.fingerprint,
            "parameters": dict(self.parameters),
            "held": self.held.describe(Labels(self.elements, topology)),
        }

    def usable_system(self) -> openmm.System | None:
        return system_from_xml(self.system) if isinstance(self.system, str) else self.system
