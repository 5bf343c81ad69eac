"""Which centres and double bonds give another isomer when flipped, and which only swap equivalent atoms."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations

from openmmfalcon.molecule.graph import BondGraph

# An atom, and those of its neighbours whose exchange flips the feature. A centre has one pivot and a double bond two.
Pivot = tuple[int, tuple[int, ...]]


def symmetry_classes(graph: BondGraph, colours: Mapping[int, Hashable]) -> dict[int, int]:
    """Split the colours until atoms of one colour have alike neighbours."""
    count = 0
    while True:
        numbers: dict[Hashable, int] = {}
        classes = {atom: numbers.setdefault(colour, len(numbers)) for atom, colour in colours.items()}
        if len(numbers) == count:
            return classes
        count = len(numbers)
        colours = {atom: (classes[atom], *sorted(classes[n] for n in graph.neighbours[atom])) for atom in classes}


def find_stereogenic(graph: BondGraph, classes: dict[int, int], features: Sequence[Sequence[Pivot]]) -> list[bool]:
    """Whether each feature is stereogenic.

    It is not if two of a pivot's branches are equivalent and exchanging them disturbs only features that are not
    stereogenic themselves. So the two centres of 1,4-dimethylcyclohexane, each of which waits on the other, both are.
    The bridgeheads of a symmetric cage do not wait on each other, since the cage lets them flip only together.
    """
    swaps = [[moved for pivot in feature for moved in _swaps(graph, classes, pivot)] for feature in features]
    extents = [{atom for pivot, branches in feature for atom in (pivot, *branches)} for feature in features]
    caged = {n for n, feature in enumerate(features) if feature[0][0] in graph.bridgeheads and swaps[n]}
    stereogenic = set(range(len(features)))
    while True:
        released = {
            n
            for n in stereogenic
            for moved in swaps[n]
            if not any(moved & extents[m] for m in stereogenic - (caged if n in caged else {n}))
        }
        if not released:
            return [n in stereogenic for n in range(len(features))]
        stereogenic -= released


def _swaps(graph: BondGraph, classes: dict[int, int], pivot: Pivot) -> list[set[int]]:
    """For each pair of equivalent branches, the atoms that move when they are exchanged."""
    atom, branches = pivot
    pairs = [(a, b) for a, b in combinations(branches, 2) if classes[a] == classes[b]]
    if not pairs:
        return []
    if any(len(graph.neighbours[a]) == 1 for a, _ in pairs):
        return [set()]
    pinned = symmetry_classes(graph, classes | {atom: -1})
    swaps = []
    for a, b in pairs:
        if pinned[a] == pinned[b]:
            others = {other: -2 - other for other in branches if other not in (a, b) and pinned[other] == pinned[a]}
            before = symmetry_classes(graph, pinned | others)
            after = symmetry_classes(graph, before | {a: -1})
            size_before, size_after = Counter(before.values()), Counter(after.values())
            swaps.append({other for other in classes if size_after[after[other]] < size_before[before[other]]})
    return swaps
