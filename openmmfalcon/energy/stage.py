"""Stages: one expression, summed over a table of terms into the interpreter's slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openmm
from openmm import unit

from openmmfalcon.energy import _native
from openmmfalcon.energy.expression import Graph, Node
from openmmfalcon.energy.parser import parse


@dataclass
class Scope:
    """What a force is written into: where its energy goes, what its expressions can name, and its stages so far."""

    masses: np.ndarray
    free_slots: Iterator[int]
    parameters: Mapping[str, float]
    functions: Mapping[str, Callable[..., Node]] = field(default_factory=dict)
    energy_slot: int = _native.ENERGY_SLOT
    stages: list[Stage] = field(default_factory=list)

    def allocate(self, count: int) -> np.ndarray:
        """Slots for intermediate values. They start at zero."""
        return np.fromiter(self.free_slots, int, count)

    def stage(self, terms: int) -> Stage:
        """A new stage, which runs after those made before it."""
        self.stages.append(Stage(self, terms))
        return self.stages[-1]


class Stage(Graph):
    """A graph, and the slots that its results are added to. Arrays have one entry for each term.

    A stage reads only slots that earlier stages have finished.
    """

    def __init__(self, scope: Scope, terms: int) -> None:
        super().__init__()
        self._scope = scope
        self.terms = terms
        self.outputs: list[tuple[Node, Node]] = []

    def point(self, particles: np.ndarray) -> list[Node]:
        """Coordinates from the molecule's own origin, good for anything that a translation leaves alone."""
        return [self.slot(_native.POSITION_SLOT + 3 * particles + axis) for axis in range(3)]

    def coordinates(self, point: list[Node], suffix: str = "") -> dict[str, Node]:
        """The point's absolute coordinates, under the names that expressions use."""
        return {name + suffix: point[axis] + self.slot(_native.ORIGIN_SLOT + axis) for axis, name in enumerate("xyz")}

    def parse(self, text: str, variables: Mapping[str, Any]) -> Node:
        return parse(self, text, {**self._scope.parameters, **variables}, self._scope.functions)

    def add(self, slots: np.ndarray | int, value: Node) -> None:
        self.outputs.append((self.slot(slots), value))

    def add_energy(self, value: Node) -> None:
        self.add(self._scope.energy_slot, value)


def plain(value: Any) -> Any:
    """Drops the unit from something that a Force returned, which is always in nm, kJ/mol and radians."""
    return value.value_in_unit(value.unit) if isinstance(value, unit.Quantity) else value


def read_terms(get: Callable[[int], Any], count: int, width: int) -> np.ndarray:
    """(width, count): the numbers that `get` returns for each term, with nested lists flattened."""
    rows = [[x for item in get(i) for x in (item if isinstance(item, tuple) else [plain(item)])] for i in range(count)]
    return np.array(rows, dtype=float).reshape(count, width).T


def parameter_names(force: openmm.Force, kind: str) -> list[str]:
    """The names of a custom force's parameters of one kind, such as "PerBond" or "Global"."""
    get = getattr(force, f"get{kind}ParameterName")
    return [get(i) for i in range(getattr(force, f"getNum{kind}Parameters")())]
