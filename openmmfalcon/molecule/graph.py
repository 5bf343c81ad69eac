"""The bond graph and its rings."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import combinations

Pair = tuple[int, int]


def pair(i: int, j: int) -> Pair:
    """The two indices in ascending order."""
    return (i, j) if i < j else (j, i)


class BondGraph:
    """Atoms, by particle index, and the bonds between them."""

    def __init__(self, atoms: Iterable[int], bonds: Iterable[Pair]) -> None:
        self.bonds: tuple[Pair, ...] = tuple(sorted(bonds))
        self.neighbours: dict[int, list[int]] = {atom: [] for atom in atoms}
        for i, j in self.bonds:
            self.neighbours[i].append(j)
            self.neighbours[j].append(i)

    def others(self, atom: int, excluded: int) -> list[int]:
        """The neighbours of `atom` but one."""
        return [other for other in self.neighbours[atom] if other != excluded]

    def distances(self, start: int, avoiding: Collection[int] = ()) -> dict[int, int]:
        """The number of bonds to each atom that can be reached without passing through `avoiding`, nearest first."""
        distances = {start: 0}
        queue = [start]
        for atom in queue:
            for other in self.neighbours[atom]:
                if other not in distances and other not in avoiding:
                    distances[other] = distances[atom] + 1
                    queue.append(other)
        return distances

    @cached_property
    def components(self) -> list[set[int]]:
        """The separate molecules."""
        found, left = [], set(self.neighbours)
        while left:
            found.append(set(self.distances(min(left))))
            left -= found[-1]
        return found

    @cached_property
    def rings(self) -> list[frozenset[int]]:
        """The atoms of each ring in a minimum cycle basis, smallest first."""
        if len(self.bonds) == len(self.neighbours) - len(self.components):
            return []  # Importing networkx takes longer than perceiving a small peptide.
        import networkx as nx

        graph = nx.Graph(self.bonds)
        systems = (graph.subgraph(atoms).copy() for atoms in nx.biconnected_components(graph) if len(atoms) > 2)
        rings = [frozenset(ring) for system in systems for ring in nx.minimum_cycle_basis(system)]
        return sorted(rings, key=lambda ring: (len(ring), sorted(ring)))

    def ring_size(self, *atoms: int) -> int:
        """The size of the smallest basis ring that holds all the atoms, or 0."""
        return next((len(ring) for ring in self.rings if ring.issuperset(atoms)), 0)

    @cached_property
    def bridgeheads(self) -> frozenset[int]:
        """Atoms at which two rings that share more than one bond part ways."""
        heads = set()
        for first, second in combinations(self.rings, 2):
            shared = first & second
            if len(shared) > 2:
                heads |= {atom for atom in shared if len((first | second).intersection(self.neighbours[atom])) > 2}
        return frozenset(heads)
