"""Names for atoms, in messages and in the user's options."""

import operator
from typing import Any

from openmm import app

from openmmfalcon.errors import FalconError
from openmmfalcon.molecule.graph import BondGraph


class Labels:
    """Calls an atom "ALA2:CA" where the user's topology names it so, and otherwise by element and index, as "C8"."""

    def __init__(self, symbols: tuple[str | None, ...], topology: app.Topology | None) -> None:
        self._labels = [f"{symbol or 'particle'}{index}" for index, symbol in enumerate(symbols)]
        self._matches: dict[str, list[int]] = {}
        if topology is None:
            self._matches = {label: [index] for index, label in enumerate(self._labels)}
            return
        full_names = [f"{atom.residue.name}{atom.residue.id}:{atom.name}" for atom in topology.atoms()]
        for atom, full_name in zip(topology.atoms(), full_names, strict=True):
            for name in (full_name, atom.name):
                self._matches.setdefault(name, []).append(atom.index)
        self._labels = [
            name if len(self._matches[name]) == 1 else f"{name}[{index}]" for index, name in enumerate(full_names)
        ]
        self._matches |= {label: [index] for index, label in enumerate(self._labels)}

    def __call__(self, index: int) -> str:
        return self._labels[index]

    def join(self, atoms: Any, separator: str = "-") -> str:
        return separator.join(map(self, atoms))

    def index(self, atom: Any) -> int:
        """The particle that an index or a name stands for."""
        if isinstance(atom, str):
            matches = self._matches.get(atom, [])
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise FalconError(f"Several atoms are called {atom!r}. Use one of {self.join(matches, ', ')}.")
            raise FalconError(f"No atom is called {atom!r}. Use a zero-based index or a name such as {self(0)!r}.")
        if hasattr(atom, "__index__") and 0 <= operator.index(atom) < len(self._labels):
            return operator.index(atom)
        raise FalconError(f"{atom!r} is not an atom. Use a name, or an index from 0 to {len(self._labels) - 1}.")


def make_topology(symbols: tuple[str | None, ...], graph: BondGraph) -> app.Topology:
    """Elements and bonds in one residue, which has the PDB's code for an unknown ligand."""
    topology = app.Topology()
    residue = topology.addResidue("UNL", topology.addChain())
    atoms = [
        topology.addAtom(f"{symbol or 'X'}{index}", app.Element.getBySymbol(symbol) if symbol else None, residue)
        for index, symbol in enumerate(symbols)
    ]
    for i, j in graph.bonds:
        topology.addBond(atoms[i], atoms[j])
    return topology
