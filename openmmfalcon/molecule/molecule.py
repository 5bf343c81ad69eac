"""Perceive the molecule in a System: its atoms, bonds, held configuration and start structure."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from openmm import app, unit

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule import checks, stereo
from openmmfalcon.molecule.bonds import find_bonds
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.elements import find_kinds
from openmmfalcon.molecule.graph import Pair, pair
from openmmfalcon.molecule.held import HeldConfiguration, HeldTorsion
from openmmfalcon.molecule.labels import Labels, make_topology
from openmmfalcon.molecule.notes import atropisomer_notes, torsion_notes
from openmmfalcon.molecule.options import Dihedral, hold_as_in, named_torsions
from openmmfalcon.molecule.potential import Potential, minimise
from openmmfalcon.molecule.snapshot import Snapshot, kelvin
from openmmfalcon.molecule.start import ASK_FOR_POSITIONS, Start, built_start, given_start
from openmmfalcon.molecule.terms import read_terms


@dataclass(frozen=True, eq=False)
class Molecule:
    """One connected molecule. All indices are the System's particle indices.

    Attributes:
        atoms: The particles that are not virtual sites.
        virtual_sites: The first particle that each virtual site depends on.
        masses: (N,) in daltons, as in the System.
        elements: The symbol of each particle; None for virtual sites, and for beads that no topology names.
        bonds: Sorted pairs (i, j), i < j, constrained ones included.
        constraints: The length in nm of each constrained bond.
        hold, free: The torsions that the user named, each as four atoms.
        topology: The user's, or one of elements and bonds.
        notes: Sentences for the user about what was assumed.
        identity: A hash of the particle order, elements, bonds, constrained pairs and held configuration.
        chemistry: The bond graph with its rings, and ideal lengths and angles.
        label: Names an atom for a message.
    """

    n_particles: int
    atoms: tuple[int, ...]
    virtual_sites: dict[int, int]
    masses: np.ndarray
    elements: tuple[str | None, ...]
    bonds: tuple[Pair, ...]
    constraints: dict[Pair, float]
    held: HeldConfiguration
    hold: tuple[Dihedral, ...]
    free: tuple[Dihedral, ...]
    topology: app.Topology
    notes: tuple[str, ...]
    identity: str
    chemistry: Chemistry = field(repr=False)
    label: Labels = field(repr=False)
    _start: Start = field(repr=False)

    @cached_property
    def positions(self) -> np.ndarray:
        """(N, 3) in nm: a local minimum near the start, with the constraints met. Found on first use."""
        return self._start.relax(self.held, self.chemistry, self.label)

    def as_configured(self, held: HeldConfiguration, positions: np.ndarray) -> "Molecule":
        """This molecule with another System's held configuration and relaxed start, which takes no energy calls."""
        configured = replace(self, held=held)
        vars(configured)["positions"] = positions
        return configured

    def swaps_from(self, identity: str, signs: list[int]) -> dict[int, int] | None:
        """Swaps of equivalent end atoms, such as a methyl's hydrogens, that turn another molecule into this one.

        The other has this `identity`, and these signs at its held centres. None if there are no such swaps.
        """
        if len(signs) != len(self.held.centres):
            return None
        centres = tuple(replace(centre, sign=sign) for centre, sign in zip(self.held.centres, signs, strict=True))
        other = replace(self.held, centres=centres)
        if identity != _identity(self.n_particles, self.chemistry, list(self.constraints), other):
            return None
        swaps: dict[int, int] = {}
        for centre in set(self.held.centres) - set(centres):
            twins = self.chemistry.twin_ends(centre.centre)
            if centre.stereogenic or not twins:
                return None
            swaps |= dict([twins, twins[::-1]])
        return swaps


def perceive(snapshot: Snapshot, *, hold: Any = (), free: Any = ()) -> Molecule:
    """The molecule in a snapshot, or a FalconError if it cannot be sampled.

    `hold` and `free` list torsions, each as four atoms or the two of its central bond, by index or by name.
    """
    system, topology = snapshot.system, snapshot.topology
    n = system.getNumParticles()
    masses = np.array([system.getParticleMass(index).value_in_unit(unit.dalton) for index in range(n)])
    checks.check_system(system, masses, topology)
    kelvin(snapshot.temperature)
    if snapshot.positions is not None:
        checks.check_finite(snapshot.positions[None], "positions")

    atoms = tuple(index for index in range(n) if not system.isVirtualSite(index))
    terms = read_terms(system, snapshot.parameters, runs_code=snapshot.fingerprint is None)
    declared = {pair(a.index, b.index) for a, b in topology.bonds()} if topology is not None else set()
    graph = find_bonds(atoms, terms, declared)
    chemistry = Chemistry(graph, find_kinds(graph, masses, topology), terms, snapshot.positions)
    elements = _elements(chemistry, n, topology)
    labels = Labels(elements, topology)
    checks.check_one_molecule(chemistry)
    if snapshot.positions is not None:
        checks.check_bond_lengths(snapshot.positions[None], chemistry, labels, "positions")
    checks.check_graph(chemistry, declared, labels)

    to_hold, to_free = named_torsions(hold, chemistry, labels), named_torsions(free, chemistry, labels)
    start, held, notes = _configuration(snapshot, chemistry, masses, labels, to_hold, to_free)
    constraints = {ends: spring.length for ends, spring in terms.springs.items() if spring.stiffness == math.inf}
    return Molecule(
        n_particles=n,
        atoms=atoms,
        virtual_sites={site: system.getVirtualSite(site).getParticle(0) for site in range(n) if site not in atoms},
        masses=masses,
        elements=elements,
        bonds=graph.bonds,
        constraints=dict(sorted(constraints.items())),
        held=held,
        hold=tuple(to_hold.values()),
        free=tuple(to_free.values()),
        topology=make_topology(elements, graph) if topology is None else topology,
        notes=tuple(notes),
        identity=_identity(n, chemistry, sorted(constraints), held),
        chemistry=chemistry,
        label=labels,
        _start=start,
    )


def _configuration(
    snapshot: Snapshot,
    chemistry: Chemistry,
    masses: np.ndarray,
    labels: Labels,
    to_hold: dict[Pair, Dihedral],
    to_free: dict[Pair, Dihedral],
) -> tuple[Start, HeldConfiguration, list[str]]:
    """The start structure, what is held in it, and notes on both."""
    if both := to_hold.keys() & to_free.keys():
        raise FalconError(f"The torsion about {labels.join(min(both))} is in both `hold` and `free`. Drop one.")
    candidates = stereo.find_candidates(chemistry, masses)
    notes = []
    if snapshot.positions is None:
        positions, note = built_start(len(masses), chemistry, candidates, snapshot.topology, labels)
        notes.append(note)
    else:
        positions = given_start(snapshot.positions, chemistry, candidates, labels)
    potential = Potential(snapshot.system, snapshot.parameters)
    potential.check_invariant(positions, chemistry.terms.runs_code)
    start = Start(positions, snapshot.system, snapshot.parameters)
    minimum = cache(lambda: minimise(snapshot.system, snapshot.parameters, positions))

    def has_high_barrier(torsion: HeldTorsion) -> bool:
        # A machine-learned energy includes the clashes, and one in the start structure could hide the barrier.
        return stereo.has_high_barrier(torsion, chemistry, potential, positions) or (
            chemistry.terms.runs_code and stereo.has_high_barrier(torsion, chemistry, potential, minimum())
        )

    torsions: dict[Pair, HeldTorsion] = {}
    soft = []
    for torsion in candidates.torsions:
        axis = torsion.atoms[1:3]
        if axis in to_free:
            continue
        if axis not in to_hold and not has_high_barrier(torsion):
            soft.append(torsion)
        elif snapshot.positions is None and torsion.stereogenic and torsion.kind != "peptide bond":
            raise FalconError(
                f"The {torsion.kind} {labels.join(axis)} has two isomers, and a System does not say which it is. "
                f"{ASK_FOR_POSITIONS} To sample both, pass free=[{axis}]."
            )
        else:
            torsions[axis] = stereo.read_torsion(torsion, positions)
    centres = tuple(stereo.read_centre(centre, positions) for centre in candidates.centres)
    if extra := to_hold.keys() - torsions.keys():
        # Rounding at the minimum gives every conformer of one basin the same value.
        relaxed = start.relax(HeldConfiguration(centres, tuple(torsions.values())), chemistry, labels, fully=True)
        torsions |= {axis: hold_as_in(relaxed, to_hold[axis], chemistry) for axis in extra}
    held = HeldConfiguration(centres, tuple(torsions[axis] for axis in sorted(torsions)))
    notes += torsion_notes(held, soft, chemistry, labels)
    notes += atropisomer_notes(chemistry, candidates.classes, to_hold.keys() | to_free.keys(), labels)
    return start, held, notes


def _elements(chemistry: Chemistry, n_particles: int, topology: app.Topology | None) -> tuple[str | None, ...]:
    named = {atom.index for atom in topology.atoms() if atom.element} if topology is not None else set()
    symbols = {
        atom: kind.symbol for atom, kind in chemistry.kinds.items() if atom in named or not kind.implicit_hydrogens
    }
    return tuple(map(symbols.get, range(n_particles)))


def _identity(n_particles: int, chemistry: Chemistry, constrained: list[Pair], held: HeldConfiguration) -> str:
    description = (
        n_particles,
        [(atom, kind.symbol) for atom, kind in chemistry.kinds.items()],
        chemistry.graph.bonds,
        constrained,
        [(centre.corners, centre.sign) for centre in held.centres],
        [(torsion.atoms, round(math.degrees(torsion.value))) for torsion in held.torsions],
    )
    return hashlib.sha256(repr(description).encode()).hexdigest()
