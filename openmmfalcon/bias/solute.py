"""Finds the sampled molecule in another System, such as a box of water."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from openmm import app

from openmmfalcon import arguments
from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.graph import Pair, pair


class Solute(NamedTuple):
    """The element of each particle, or None, and the bonds."""

    elements: Sequence[str | None]
    bonds: Sequence[Pair]

    def locate(self, topology: app.Topology | None, atoms: Any) -> np.ndarray:
        """The other System's index of each particle. `atoms` is the first of them, all of them, or None to search."""
        if topology is None:
            return self._indices(0 if atoms is None else atoms)
        if not isinstance(topology, app.Topology):
            raise FalconError(f"The topology must be an openmm.app.Topology, not {type(topology).__name__}.")
        elements = [atom.element and atom.element.symbol for atom in topology.atoms()]
        bonds = {pair(a.index, b.index) for a, b in topology.bonds()}

        def fits(indices: Sequence[int]) -> bool:
            return all(
                index < len(elements) and (None in (own, elements[index]) or own == elements[index])
                for own, index in zip(self.elements, indices, strict=True)
            ) and all(pair(indices[i], indices[j]) in bonds for i, j in self.bonds)

        if atoms is not None:
            indices = self._indices(atoms)
            if not fits(indices.tolist()):
                raise FalconError(
                    "In this topology, `atoms` do not have the sampled molecule's elements and bonds. Give the index "
                    "there of each of its particles, in the sampler's order, or leave `atoms` out to search for it."
                )
            return indices
        starts = [start for start in range(len(elements)) if fits(range(start, start + len(self.elements)))]
        if len(starts) > 1:
            raise FalconError(
                f"The topology holds {len(starts)} copies of the molecule, which start at particles {starts[:10]}. "
                f"Choose one, as in atoms={starts[0]}."
            )
        if not starts:
            raise FalconError(
                "The topology does not hold the sampled molecule with its atoms in the same order and its bonds. "
                "Pass `atoms`: the index there of each of its particles, in the sampler's order."
            )
        return self._indices(starts[0])

    def _indices(self, atoms: Any) -> np.ndarray:
        count = len(self.elements)
        if isinstance(atoms, Integral):
            return arguments.whole_number(atoms, "atoms", least=0) + np.arange(count)
        indices = np.array(atoms, dtype=object)
        if indices.shape != (count,) or not all(isinstance(index, Integral) and int(index) >= 0 for index in indices):
            raise FalconError(
                f"atoms must be the index of the molecule's first particle, or a list of the indices of all {count}, "
                f"not {atoms!r}."
            )
        if len(set(indices)) < count:
            raise FalconError("atoms lists a particle twice. Each of the molecule's particles needs its own index.")
        return indices.astype(int)
