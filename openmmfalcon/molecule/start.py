"""The start structure: the user's or a built one, and its relaxation."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np
import openmm
from openmm import app

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.builder import embed, exchangeable_branches
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.held import HeldCentre, HeldConfiguration, HeldTorsion
from openmmfalcon.molecule.labels import Labels
from openmmfalcon.molecule.peptides import find_peptide_bonds, natural_centres
from openmmfalcon.molecule.potential import MAX_ITERATIONS, minimise
from openmmfalcon.molecule.stereo import Candidates, read_centre, read_torsion

ASK_FOR_POSITIONS = "Pass positions of the isomer that you mean, or a Simulation or Context that has them."
# Beyond this many particles, full descents go on folding the chain long after its bonds and angles have settled.
_FULLY_RELAXED = 100
_FEWEST_ITERATIONS = 150


@dataclass(frozen=True, eq=False)
class Start:
    """A structure in which every held centre has a clear hand, and the energy to relax it on."""

    positions: np.ndarray
    system: openmm.System
    parameters: dict[str, float]

    def relax(self, held: HeldConfiguration, chemistry: Chemistry, labels: Labels, fully: bool = False) -> np.ndarray:
        """A local minimum in the held configuration. Unless `fully`, a large molecule's torsions may stop short."""
        share = 1.0 if fully else min(1.0, (_FULLY_RELAXED / len(self.positions)) ** 2)
        iterations = max(round(share * MAX_ITERATIONS), _FEWEST_ITERATIONS)
        descend = partial(minimise, self.system, self.parameters, iterations=iterations)
        positions = descend(self.positions)
        if not held.contains(positions[None])[0]:
            # A clash can throw a centre inside out. The scaffold undoes clashes gently.
            positions = descend(embed(chemistry, len(positions), held, self.positions))
        if flipped := held.broken_in(positions[None], labels):
            raise FalconError(
                f"The System has no minimum with the start's configuration at {flipped}: minimising flips it. An "
                "improper torsion or a restraint may favour the other isomer. Start from that one, or change the term."
            )
        return positions


def given_start(positions: np.ndarray, chemistry: Chemistry, candidates: Candidates, labels: Labels) -> np.ndarray:
    """The user's positions, with any flattened methyl or the like made tetrahedral."""
    centres = tuple(read_centre(centre, positions) for centre in candidates.centres)
    if flat := [centre.centre for centre in centres if centre.stereogenic and not centre.sign]:
        raise FalconError(
            f"The positions are flat at the stereocentre {labels.join(flat, ', ')}, so they do not say which isomer "
            "this is. Pass a three-dimensional structure."
        )
    if all(centre.sign for centre in centres):
        return positions
    torsions = tuple(read_torsion(torsion, positions) for torsion in candidates.torsions)
    return embed(chemistry, len(positions), HeldConfiguration(centres, torsions), positions)


def built_start(
    n_particles: int, chemistry: Chemistry, candidates: Candidates, topology: app.Topology | None, labels: Labels
) -> tuple[np.ndarray, str]:
    """A structure from the force field's ideal geometry, and a sentence on what was assumed."""
    names = [atom.name for atom in topology.atoms()] if topology is not None else [""] * n_particles
    natural = natural_centres(chemistry, lambda atom: (names[atom], atom))
    if unknown := [held.centre for held in candidates.centres if held.stereogenic and held.centre not in natural]:
        raise FalconError(
            f"The molecule has stereocentres ({labels.join(unknown, ', ')}), and a System does not say which "
            f"isomer it is. {ASK_FOR_POSITIONS}"
        )
    centres = tuple(replace(held, sign=_chosen_sign(held, natural, chemistry)) for held in candidates.centres)
    peptide_bonds = find_peptide_bonds(chemistry)
    torsions = [HeldTorsion(bond.atoms, math.pi) for bond in peptide_bonds]
    torsions += [
        torsion
        for torsion in candidates.torsions
        if torsion.kind != "peptide bond" and not chemistry.graph.ring_size(*torsion.atoms[1:3])
    ]
    positions = embed(chemistry, n_particles, HeldConfiguration(centres, tuple(torsions)), None)
    assumed = ["natural (L) amino acids"] * any(held.stereogenic for held in centres)
    assumed += ["trans peptide bonds"] * bool(peptide_bonds)
    note = "No positions were given, so the start was built from the force field's equilibrium geometry"
    return positions, f"{note}, with {' and '.join(assumed)}." if assumed else f"{note}."


def _chosen_sign(held: HeldCentre, natural: dict[int, tuple[int, int, int]], chemistry: Chemistry) -> int:
    """The natural hand; or else a fixed one, so that the choice is the same on every machine; or 0 in a cage."""
    if held.centre in natural:
        triple = natural[held.centre]
        order = [*(atom for atom in held.neighbours if atom not in triple), *triple]
        return -1 if sum(a > b for a, b in combinations(order, 2)) % 2 else 1
    return 1 if exchangeable_branches(chemistry.graph, held.centre) else 0
