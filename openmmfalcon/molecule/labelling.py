"""Renames equivalent atoms in frames of the molecule, so that they have its held configuration."""

import numpy as np

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.automorphisms import find_symmetries
from openmmfalcon.molecule.molecule import Molecule

_MOST_LABELLINGS = 32


def as_held(frames: np.ndarray, molecule: Molecule) -> np.ndarray:
    """Frames (F, N, 3) of this isomer, relabelled where need be. Those for which no labelling is found are left out.

    Dynamics keeps a labelling, such as the order of a methyl's hydrogens, so there is one for each run among them.
    """
    kept: list[np.ndarray] = []
    order = np.arange(molecule.n_particles)
    for _ in range(_MOST_LABELLINGS):
        inside = molecule.held.contains(frames[:, order])
        kept.append(frames[inside][:, order])
        frames = frames[~inside]
        if not len(frames):
            break
        orders, hands = find_symmetries(molecule, frames[0])
        order = next(iter(orders[hands > 0]), order)
    if not any(map(len, kept)):
        raise FalconError(
            "The trajectory labels equivalent atoms otherwise than the start structure, and cannot be matched to it. "
            "Make the sampler from one of its frames."
        )
    return np.concatenate(kept)
