"""Turns a stage's graph into instructions for the interpreter in cpp/kernel.h, or for a CUDA kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from openmmfalcon.energy import _native
from openmmfalcon.energy.expression import Node, ancestry

_OPERATION_NUMBERS = {name: number for number, name in enumerate(_native.OPERATIONS)}
Instruction = tuple[str, tuple[Node, ...]]


class Program(NamedTuple):
    """Straight-line code that runs once for each term. cpp/kernel.h says what the numbers mean."""

    instructions: list[list[int]]  # rows of (code, target, a, b, c)
    registers: int
    slots: np.ndarray  # (terms, columns) uint32
    constants: np.ndarray  # (terms, columns) float32
    table: np.ndarray  # float32


def assemble(terms: int, outputs: Sequence[tuple[Node, Node]]) -> Program:
    """A program that, for each term and each (slot, value), adds the value to the slot."""
    tables = _Tables()
    chosen: dict[Node, Instruction] = {}

    def operands(node: Node) -> tuple[Node, ...]:
        if node.args:
            chosen[node] = _choose(node, tables)
            return chosen[node][1]
        return ()

    # Each addition is one instruction, so it is safe for two columns of a term to name the same slot.
    additions = [(slot, _sum(value, slot)) for slot, value in outputs]
    nodes = ancestry([node for _, (_, arguments) in additions for node in arguments], operands)
    # In order of depth, neighbouring instructions are independent, and the processor can overlap them.
    depth: dict[Node, int] = {}
    for node in sorted(nodes, key=lambda node: bool(node.args)):
        depth[node] = 1 + max(depth[argument] for argument in chosen[node][1]) if node.args else 0
    program = [(node, chosen[node]) for node in sorted(nodes, key=depth.__getitem__) if node.args] + additions
    slots = [node for node in nodes if node.op == "slot"]
    constants = [node for node in nodes if node.is_constant]

    place = {node: column for leaves in (slots, constants) for column, node in enumerate(leaves)}
    last_use = {node: step for step, (_, (_, arguments)) in enumerate(program) for node in arguments}
    free: list[int] = []
    registers = 0
    rows = []
    for step, (target, (op, arguments)) in enumerate(program):
        free += [place[node] for node in dict.fromkeys(arguments) if node.args and last_use[node] == step]
        if target.args:
            if not free:
                free.append(len(slots) + registers)
                registers += 1
            place[target] = free.pop()
        code = 8 * _OPERATION_NUMBERS[op] + sum(node.is_constant << bit for bit, node in enumerate(arguments))
        rows.append([code, place[target], *(place[node] for node in arguments), 0, 0][:5])
    return Program(
        rows, registers, _columns(slots, terms, np.uint32), _columns(constants, terms, np.float32), tables.joined()
    )


class _Tables:
    """The tables that a stage looks up, end to end."""

    def __init__(self) -> None:
        self._tables: list[np.ndarray] = [np.zeros(0)]
        self._starts: dict[int, int] = {}

    def start(self, table: np.ndarray) -> int:
        if id(table) not in self._starts:
            self._starts[id(table)] = sum(map(len, self._tables))
            self._tables.append(table)
        return self._starts[id(table)]

    def joined(self) -> np.ndarray:
        return np.concatenate(self._tables).astype(np.float32)


def _choose(node: Node, tables: _Tables) -> Instruction:
    if node.op == "add":
        return _sum(*node.args)
    if node.op == "lookup":
        index, start = node.args[0], node.graph.wrap(tables.start(node.data))
        if index.op == "add" and index.args[0].is_constant:
            index, start = index.args[1], start + index.args[0]
        return "lookup", (_bare(index), start)
    return node.op, tuple(map(_bare, node.args))


def _sum(a: Node, b: Node) -> Instruction:
    """a + b, with a product among them fused in."""
    a, b = _bare(a), _bare(b)
    if b.op == "mul" and (a.op != "mul" or _is_negated_product(b)):
        a, b = b, a
    if _is_negated_product(a):
        return "mul_subtract", (*map(_bare, a.args[1].args), b)
    if a.op == "mul":
        return "mul_add", (*map(_bare, a.args), b)
    return "add", (a, b)


def _is_negated_product(node: Node) -> bool:
    return node.op == "mul" and node.args[0].equals(-1) and node.args[1].op == "mul"


def _bare(node: Node) -> Node:
    while node.op in ("opaque", "measure"):
        node = node.args[0]
    return node


def _columns(leaves: list[Node], terms: int, dtype: type) -> np.ndarray:
    columns: np.ndarray = np.empty((len(leaves), terms), dtype)
    with np.errstate(over="ignore"):
        for column, leaf in zip(columns, leaves, strict=True):
            column[:] = leaf.data
    return np.ascontiguousarray(columns.T)
