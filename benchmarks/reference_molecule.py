"""What the reference run needs to know about a molecule, from its elements and a relaxed structure.

This repeats the package's chemistry on purpose, by other means: a reference must not share the sampler's mistakes.
"""

import itertools
from dataclasses import dataclass

import networkx as nx
import numpy as np

Quad = tuple[int, int, int, int]

_COVALENT_RADII = {"H": 0.031, "B": 0.084, "C": 0.076, "N": 0.071, "O": 0.066, "F": 0.057}  # nm
_COVALENT_RADII |= {"Si": 0.111, "P": 0.107, "S": 0.105, "Cl": 0.102, "Se": 0.120, "Br": 0.120, "I": 0.139}
_LONGEST_DOUBLE_BOND = 0.140
_UNSATURATED = {("C", 3), ("N", 2)}
_STAGGERED = ((0, 120), (120, 240), (240, 360))
_CIS = ((-90, 90),)
_POSITIVE = ((0, 180),)


def dihedrals(positions: np.ndarray, quads: np.ndarray) -> np.ndarray:
    """Degrees (..., K), of positions (..., N, 3) and atom indices (K, 4)."""
    a, b, c = np.moveaxis(np.diff(positions[..., quads, :], axis=-2), -2, 0)
    ab, bc = np.cross(a, b), np.cross(b, c)
    return np.degrees(np.arctan2(np.linalg.norm(b, axis=-1) * (a * bc).sum(-1), (ab * bc).sum(-1)))


@dataclass(frozen=True)
class State:
    """The conformations whose dihedral over `atoms` lies within `degrees`, a range that may wrap."""

    name: str
    atoms: Quad
    degrees: tuple[float, float]

    def holds(self, positions: np.ndarray, margin: float = 0) -> np.ndarray:
        """Which of `positions` (..., N, 3) are in the range, once it is widened by `margin` degrees at each end."""
        low, high = self.degrees[0] - margin, self.degrees[1] + margin
        return (dihedrals(positions, np.array([self.atoms]))[..., 0] - low) % 360 < (high - low) % 360


@dataclass(frozen=True)
class Rotor:
    """A freely turning bond. `moved` holds the atoms on the side of `pivot`, itself included."""

    anchor: int
    pivot: int
    moved: np.ndarray


class Molecule:
    """Rotors, states and the held configuration. `elements` has None for virtual sites; `positions` are in nm."""

    def __init__(self, elements: list[str | None], positions: np.ndarray) -> None:
        self._elements = {atom: element for atom, element in enumerate(elements) if element}
        self._positions = positions
        self._graph = graph = self._bond_graph()
        self.rotors: list[Rotor] = []
        self.states: list[State] = []
        held_torsions = []
        for b, c in sorted(nx.bridges(graph)):
            if not (self._is_bent(b) and self._is_bent(c)):
                continue
            quad = (self._substituent(b, c), b, c, self._substituent(c, b))
            if self._is_double(b, c) or self._is_peptide(b, c) or self._is_peptide(c, b):
                held_torsions.append(quad)
                continue
            self.rotors.append(self._rotor(b, c))
            self._add_states("torsion", quad, _STAGGERED if 4 in (graph.degree[b], graph.degree[c]) else _CIS)

        rings = nx.minimum_cycle_basis(graph)
        flexible = [ring for ring in rings if len(ring) > 3 and any(graph.degree[atom] == 4 for atom in ring)]
        self.largest_flexible_ring = max(map(len, flexible), default=0)
        for ring in flexible:
            order = [atom for atom, _ in nx.find_cycle(graph.subgraph(ring))]
            for start in range(len(order)):
                a, b, c, d = (order[(start + step) % len(order)] for step in range(4))
                if 4 in (graph.degree[b], graph.degree[c]):
                    self._add_states("ring", (a, b, c, d), _POSITIVE)

        centres = [atom for atom in graph if self._keeps_handedness(atom, rings)]
        self.amines = [atom for atom in graph if self._is_amine(atom) and atom not in centres]
        for atom in self.amines:
            self._add_states("inversion", self._improper(atom), _POSITIVE)

        # Each held dihedral stays in one half of the circle: a side of a plane, or cis or trans.
        self._held = np.array([*map(self._improper, centres), *held_torsions], dtype=int).reshape(-1, 4)
        self._held_offsets = np.repeat([0, 90], [len(centres), len(held_torsions)])
        self._start_halves = self._halves(positions)

    def is_same_isomer(self, positions: np.ndarray) -> bool:
        return bool((self._halves(positions) == self._start_halves).all())

    def _halves(self, positions: np.ndarray) -> np.ndarray:
        return (dihedrals(positions, self._held) + self._held_offsets) % 360 < 180

    def _bond_graph(self) -> nx.Graph:
        if unknown := set(self._elements.values()) - set(_COVALENT_RADII):
            raise ValueError(f"the reference run does not know the elements {', '.join(sorted(unknown))}")
        graph = nx.Graph()
        graph.add_nodes_from(self._elements)
        for i, j in itertools.combinations(self._elements, 2):
            if self._distance(i, j) < 1.25 * sum(_COVALENT_RADII[self._elements[atom]] for atom in (i, j)):
                graph.add_edge(i, j)
        if not nx.is_connected(graph):
            raise ValueError("the reference run needs a single molecule")
        return graph

    def _distance(self, i: int, j: int) -> float:
        return float(np.linalg.norm(self._positions[i] - self._positions[j]))

    def _kind(self, atom: int) -> tuple[str, int]:
        return self._elements[atom], self._graph.degree[atom]

    def _neighbours(self, atom: int, kind: tuple[str, int]) -> list[int]:
        return [other for other in self._graph[atom] if self._kind(other) == kind]

    def _is_bent(self, atom: int) -> bool:
        """Whether a dihedral can pass through the atom: it is neither terminal nor linear."""
        if self._graph.degree[atom] != 2:
            return self._graph.degree[atom] > 2
        i, j = self._graph[atom]
        return self._distance(i, j) < 0.98 * (self._distance(i, atom) + self._distance(atom, j))

    def _substituent(self, atom: int, other: int) -> int:
        return min(set(self._graph[atom]) - {other}, key=lambda each: (-self._graph.degree[each], each))

    def _improper(self, atom: int) -> Quad:
        a, b, c, *_ = sorted(self._graph[atom])
        return a, b, c, atom

    def _is_double(self, b: int, c: int) -> bool:
        return {self._kind(b), self._kind(c)} <= _UNSATURATED and self._distance(b, c) < _LONGEST_DOUBLE_BOND

    def _is_carbonyl(self, atom: int) -> bool:
        return self._kind(atom) == ("C", 3) and bool(self._neighbours(atom, ("O", 1)))

    def _is_peptide(self, carbon: int, nitrogen: int) -> bool:
        """C(=O)–NH between two saturated carbons, of which at least one is an amino acid's α carbon."""
        if not (self._is_carbonyl(carbon) and self._kind(nitrogen) == ("N", 3)):
            return False
        before, after = self._neighbours(carbon, ("C", 4)), self._neighbours(nitrogen, ("C", 4))
        if not (before and after and self._neighbours(nitrogen, ("H", 1))):
            return False
        follows_residue = any(self._elements[atom] == "N" for atom in self._graph[before[0]])
        return follows_residue or any(map(self._is_carbonyl, self._graph[after[0]]))

    def _is_amine(self, atom: int) -> bool:
        return self._kind(atom) == ("N", 3) and all(self._graph.degree[other] != 3 for other in self._graph[atom])

    def _keeps_handedness(self, atom: int, rings: list[list[int]]) -> bool:
        if not self._is_amine(atom):
            return self._graph.degree[atom] == 4 or self._kind(atom) in {("S", 3), ("P", 3)}
        own = [set(ring) for ring in rings if atom in ring]
        bridgehead = any(len(one & other) > 2 for one, other in itertools.combinations(own, 2))
        return bridgehead or any(len(ring) == 3 for ring in own)

    def _rotor(self, b: int, c: int) -> Rotor:
        side = nx.node_connected_component(nx.restricted_view(self._graph, [], [(b, c)]), c)
        return Rotor(b, c, np.array(sorted(side)))

    def _add_states(self, kind: str, quad: Quad, sectors: tuple[tuple[int, int], ...]) -> None:
        label = "-".join(f"{self._elements[atom]}{atom}" for atom in quad)
        self.states += [State(f"{kind} {label} in {low}..{high}", quad, (low, high)) for low, high in sectors]
