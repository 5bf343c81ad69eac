"""Expression graphs: the one form in which every force is written.

A graph describes one term of a force. Its constants are numbers, or arrays with an entry for each term. Nodes are
simplified as they are made: equal nodes are shared, constants are folded, and constant factors and summands move
outwards until they meet. So whatever depends on parameters alone is computed once, here, in double precision.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

# What each operation does to constants. The interpreter in cpp/kernel.cpp does the same to conformations.
FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "recip": np.reciprocal,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "floor": np.floor,
    "min": np.minimum,
    "max": np.maximum,
    "select": lambda a, b, c: np.where(a != 0, b, c),
    "if_nonnegative": lambda a, b, c: np.where(a >= 0, b, c),
    "exp": np.exp,
    "log": np.log,
    "pow": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "atan2": np.arctan2,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
}
_LARGEST_EXPANDED_POWER = 64


class NoKernelError(Exception):
    """A force uses something that kernels cannot express, so the Context must score it."""


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """An operation on earlier nodes. Besides those in `FOLDS` there are:

    - `constant`: `data` is its value;
    - `slot`: `data` says which slot of the interpreter each term reads;
    - `lookup`: the entry of the array `data` at the argument;
    - `opaque`: its argument, hidden from simplification;
    - `measure`: its argument, with hand-written derivatives in `data` (see `geometry`).
    """

    graph: Graph
    serial: int
    op: str
    args: tuple[Node, ...]
    data: Any

    __array_ufunc__ = None  # array * node is a node

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def equals(self, number: float) -> bool:
        return self.is_constant and self.data.ndim == 0 and self.data == number

    def apply(self, op: str, *others: Value) -> Node:
        """The operation `op`, with this node as its first argument."""
        args = (self, *map(self.graph.wrap, others))
        if all(arg.is_constant for arg in args):
            with np.errstate(all="ignore"):
                return self.graph.wrap(FOLDS[op](*(arg.data for arg in args)))
        simpler = _RULES[op](*args) if op in _RULES else None
        return simpler or self.graph.node(op, args)

    def lookup(self, table: np.ndarray) -> Node:
        if self.is_constant:
            return self.graph.wrap(table.take(self.data.astype(int), mode="clip"))
        return self.graph.node("lookup", (self,), table, id(table))

    def opaque(self) -> Node:
        return self if self.is_constant else self.graph.node("opaque", (self,))

    def __add__(self, other: Value) -> Node:
        return self.apply("add", other)

    def __mul__(self, other: Value) -> Node:
        return self.apply("mul", other)

    def __pow__(self, other: Value) -> Node:
        return self.apply("pow", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Node:
        return self * -1.0

    def __sub__(self, other: Value) -> Node:
        return self + -other

    def __rsub__(self, other: Value) -> Node:
        return -self + other

    def __truediv__(self, other: Value) -> Node:
        return self * self.graph.wrap(other).apply("recip")

    def __rtruediv__(self, other: Value) -> Node:
        return self.apply("recip") * other


Value = Node | float | np.ndarray


class Graph:
    """Makes nodes, and makes each only once."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def node(self, op: str, args: tuple[Node, ...], data: Any = None, identity: Hashable = None) -> Node:
        key = (op, frozenset(args) if op in ("add", "mul") else args, identity)
        if key not in self._nodes:
            self._nodes[key] = Node(self, len(self._nodes), op, args, data)
        return self._nodes[key]

    def wrap(self, value: Value) -> Node:
        if isinstance(value, Node):
            return value
        array = np.asarray(value, dtype=np.float64)
        if array.ndim and array.size and (array == array[0]).all():
            array = np.asarray(array[0])
        return self._leaf("constant", array)

    def slot(self, indices: np.ndarray | int) -> Node:
        return self._leaf("slot", np.asarray(indices, dtype=np.uint32))

    def _leaf(self, op: str, array: np.ndarray) -> Node:
        content = array.tobytes()
        return self.node(op, (), np.frombuffer(content, array.dtype).reshape(array.shape), content)


def ancestry(roots: Iterable[Node], arguments: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The roots and all that they are computed from, arguments first."""
    found = set(roots)
    pending = list(found)
    while pending:
        for argument in arguments(pending.pop()):
            if argument not in found:
                found.add(argument)
                pending.append(argument)
    return sorted(found, key=lambda node: node.serial)


def _split(node: Node, op: str) -> tuple[Node, Node]:
    """(c, x) with c constant, such that the node is c + x or c·x. Sums and products keep their constant first."""
    if node.op == op and node.args[0].is_constant:
        return node.args[0], node.args[1]
    return node.graph.wrap(0.0 if op == "add" else 1.0), node


def _add(a: Node, b: Node) -> Node | None:
    if b.is_constant:
        a, b = b, a
    if a.is_constant:
        offset, rest = _split(b, "add")
        offset = a + offset
        return rest if offset.equals(0) else a.graph.node("add", (offset, rest))
    (p, x), (q, y) = _split(a, "mul"), _split(b, "mul")
    if x is y:
        return (p + q) * x
    if p is q and not p.equals(1):
        return p * (x + y)
    return None


def _mul(a: Node, b: Node) -> Node | None:
    if b.is_constant:
        a, b = b, a
    q, y = _split(b, "mul")
    if a.is_constant:
        factor = a * q
        return factor if factor.equals(0) else y if factor.equals(1) else a.graph.node("mul", (factor, y))
    p, x = _split(a, "mul")
    if x is not a or y is not b:
        return (p * q) * (x * y)
    if a is b and a.op == "sqrt" and a.args[0].op == "measure":
        return a.args[0]
    return None


def _recip(a: Node) -> Node | None:
    if a.op == "recip":
        return a.args[0]
    if a.op == "mul" and (a.args[0].is_constant or a.args[0] is a.args[1]):
        return a.args[0].apply("recip") * a.args[1].apply("recip")
    return None


def _pow(base: Node, exponent: Node) -> Node | None:
    if not exponent.is_constant or exponent.data.ndim:
        return None
    n = float(exponent.data)
    if not (2 * n).is_integer() or abs(n) > _LARGEST_EXPANDED_POWER:
        return None
    if n < 0:
        return (1 / base) ** -n
    if not n.is_integer():
        return base.apply("sqrt") * base ** (n - 0.5)
    if n < 2:
        return base if n else base.graph.wrap(1.0)
    half = base ** (n // 2)
    return half * half * base ** (n % 2)


def _select(condition: Node, a: Node, b: Node) -> Node | None:
    if condition.op == "if_nonnegative" and condition.args[1].equals(1) and condition.args[2].equals(0):
        return condition.args[0].apply("if_nonnegative", a, b)
    if condition.is_constant and not condition.data.ndim:
        return b if condition.equals(0) else a
    return a if a is b else None


_RULES: dict[str, Callable[..., Node | None]] = {
    "add": _add,
    "mul": _mul,
    "recip": _recip,
    "pow": _pow,
    "select": _select,
    "if_nonnegative": lambda _, a, b: a if a is b else None,
}
