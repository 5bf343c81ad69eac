"""The target that an ensemble is reweighted to: the same molecule, with other energies or at another temperature."""

import math
import uuid
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from openmm import app

from openmmfalcon.contents import Contents
from openmmfalcon.errors import FalconError
from openmmfalcon.model.constraint_measure import ConstraintMeasure
from openmmfalcon.molecule.elements import find_kinds
from openmmfalcon.molecule.held import HeldConfiguration
from openmmfalcon.molecule.molecule import Molecule, perceive
from openmmfalcon.molecule.snapshot import Snapshot, kelvin
from openmmfalcon.provenance import Provenance

_CHUNK = 8192  # conformations
_REMEDY = "Weights carry over only between Systems of one molecule. Sample this one with its own FalconSampler."


class NewTarget:
    """Refuses a System of other atoms, constraints or held configuration.

    Attributes:
        snapshot, molecule, provenance, origin: Those of the new target.
        keeps_system: Whether only the temperature changes.
    """

    def __init__(self, old: Contents, known: Provenance, system: Any, temperature: Any) -> None:
        self._known = known
        self.snapshot = snapshot = _snapshot(old, known, system, temperature)
        self.keeps_system = system is None or (
            known.fingerprint is not None and snapshot.fingerprint == known.fingerprint
        )
        self.molecule = _same_molecule(snapshot, known, old.topology)
        self.provenance = replace(
            known,
            system=snapshot.system,
            fingerprint=snapshot.fingerprint,
            parameters=snapshot.parameters,
            masses=self.molecule.masses,
        )
        self.origin = f"{snapshot.target_name or uuid.uuid4()} {known.identity}"

    def log_mass_factors(self, positions: np.ndarray) -> np.ndarray:
        """(n,) what other masses add to the log weights: with constraints, they are part of the measure."""
        factors, pairs = np.zeros(len(positions)), sorted(self._known.constraints)
        if pairs and (self._known.masses != self.molecule.masses).any():
            old, new = (ConstraintMeasure(pairs, masses) for masses in (self._known.masses, self.molecule.masses))
            for start in range(0, len(positions), _CHUNK):
                batch = torch.tensor(positions[start : start + _CHUNK]).permute(1, 2, 0).contiguous()
                factors[start : start + _CHUNK] = (new(batch) - old(batch)).nan_to_num(0, 0, 0).numpy()
        return factors


def _snapshot(old: Contents, known: Provenance, system: Any, temperature: Any) -> Snapshot:
    if system is not None:
        snapshot = Snapshot(system, temperature=temperature, default_temperature=old.temperature)
        kelvin(snapshot.temperature)
        return snapshot
    if temperature is None:
        raise FalconError("reweight needs a System, Context or Simulation, or a temperature, or both.")
    if (same := known.usable_system()) is None:
        raise FalconError(
            "The ensemble's System runs code, which its file does not hold, and the search for missed basins needs it. "
            "Pass it again: reweight(system, temperature=...)."
        )
    snapshot = Snapshot(same, temperature=temperature)
    snapshot.parameters, snapshot.fingerprint = known.parameters, known.fingerprint
    return snapshot


def _same_molecule(snapshot: Snapshot, known: Provenance, topology: app.Topology) -> Molecule:
    if (count := snapshot.system.getNumParticles()) != len(known.masses):
        raise FalconError(f"The System has {count} particles, and the ensemble has {len(known.masses)}. {_REMEDY}")
    own_positions = snapshot.positions
    snapshot.positions, snapshot.topology = known.start, snapshot.topology or topology
    # A plain torsion is held at a minimum, which the new System may put elsewhere and which would be costly to find.
    plain = {torsion.atoms[1:3] for torsion in known.held.torsions if torsion.kind == "torsion"}
    try:
        molecule = perceive(snapshot, hold=[each for each in known.hold if each[1:3] not in plain], free=known.free)
    except FalconError as error:
        raise FalconError(f"The System does not fit the ensemble's molecule. {error}") from error
    if difference := _difference(molecule, known, plain):
        raise FalconError(f"The System differs from the ensemble's in {difference}. {_REMEDY}")
    if own_positions is not None and (
        flipped := known.held.stereogenic().broken_in(own_positions[None], molecule.label)
    ):
        raise FalconError(
            f"The Context's positions differ from the ensemble's held configuration at {flipped}. {_REMEDY} "
            "If you mean the ensemble's isomer, call ensemble.seed(context) first."
        )
    return molecule.as_configured(known.held, known.start)


def _difference(molecule: Molecule, known: Provenance, plain: set[tuple[int, int]]) -> str | None:
    """The first thing that makes `molecule` another one, in words."""
    graph, label = molecule.chemistry.graph, molecule.label
    if molecule.atoms != tuple(np.flatnonzero(known.masses)) or molecule.bonds != known.bonds:
        return "its bonds or the order of its atoms"
    # A bare System was given the ensemble's topology, so only its masses can tell that it has other elements.
    old, new = (find_kinds(graph, masses, None) for masses in (known.masses, molecule.masses))
    for atom in molecule.atoms:
        readings = {molecule.elements[atom], known.elements[atom]}, {old[atom].symbol, new[atom].symbol}
        if any(len(symbols - {None}) > 1 for symbols in readings):
            return f"the element of {label(atom)}"
    for ends in sorted(molecule.constraints.keys() | known.constraints.keys()):
        if not math.isclose(molecule.constraints.get(ends, 0), known.constraints.get(ends, 0), rel_tol=1e-6):
            return f"its constraints, as on {label.join(ends)} (both need the same bonds constrained, to equal lengths)"
    chemical = tuple(torsion for torsion in known.held.torsions if torsion.atoms[1:3] not in plain)
    expected = HeldConfiguration(known.held.centres, chemical)
    if _essence(molecule.held) != _essence(expected):
        changed = set(molecule.held.describe(label)) ^ set(expected.describe(label))
        return f"its held configuration ({'; '.join(sorted(changed))})"
    return None


def _essence(held: HeldConfiguration) -> tuple[list[Any], list[Any]]:
    return [(each.corners, each.sign) for each in held.centres], [(each.atoms, each.value) for each in held.torsions]
