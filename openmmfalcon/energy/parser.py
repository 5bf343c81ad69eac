"""Reads the algebraic expressions of OpenMM's custom forces into graphs."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from openmmfalcon.energy.expression import FOLDS, Graph, Node, NoKernelError
from openmmfalcon.energy.geometry import angle, dihedral, distance

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# A function's name includes its opening parenthesis, so a function and a variable can share a name.
_TOKEN = re.compile(rf"{_NUMBER}|[-+*/^(),]|[^-+*/^(),\s]+\(?")
_NEGATION = 2
# Each operator's precedence, that of its right operand, and its meaning.
_OPERATORS: dict[str, tuple[int, int, Callable[[Node, Node], Node]]] = {
    "+": (0, 1, Node.__add__),
    "-": (0, 1, Node.__sub__),
    "*": (1, 2, Node.__mul__),
    "/": (1, 2, Node.__truediv__),
    "^": (3, 3, Node.__pow__),
}


def _of_coordinates(measure: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *xyz: measure(*(xyz[i : i + 3] for i in range(0, len(xyz), 3)))


def _primitive(op: str) -> Callable[..., Node]:
    return lambda first, *rest: first.apply(op, *rest)


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{op: _primitive(op) for op in FOLDS},
    "step": lambda x: x.apply("if_nonnegative", 1.0, 0.0),
    "delta": lambda x: x.apply("select", 0.0, 1.0),
    "ceil": lambda x: -(-x).apply("floor"),
    "square": lambda x: x**2,
    "cube": lambda x: x**3,
    "sec": lambda x: 1 / x.apply("cos"),
    "csc": lambda x: 1 / x.apply("sin"),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "cot": lambda x: x.apply("cos") / x.apply("sin"),
    "asin": lambda x: x.apply("atan2", ((1 - x) * (1 + x)).apply("sqrt")),
    "acos": lambda x: ((1 - x) * (1 + x)).apply("sqrt").apply("atan2", x),
    "atan": lambda x: x.apply("atan2", 1.0),
    "sinh": lambda x: (x.apply("exp") - (-x).apply("exp")) / 2,
    "cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) / 2,
    "distance": distance,
    "angle": angle,
    "dihedral": dihedral,
    "pointdistance": _of_coordinates(distance),
    "pointangle": _of_coordinates(angle),
    "pointdihedral": _of_coordinates(dihedral),
}


def parse(graph: Graph, text: str, variables: Mapping[str, Any], functions: Mapping[str, Callable[..., Node]]) -> Node:
    """The value of `text`, in which each `; name = ...` defines a name for all that stands to its left.

    A variable is a node, a constant, or the list of a point's three coordinates.
    """
    main, *definitions = text.split(";")
    reader = _Reader(graph, dict(variables), {**_FUNCTIONS, **functions})
    for definition in filter(str.strip, reversed(definitions)):
        name, _, body = definition.partition("=")
        reader.define(name.strip(), body)
    return reader.read(main)


class _Reader:
    def __init__(self, graph: Graph, variables: dict[str, Any], functions: dict[str, Callable[..., Node]]) -> None:
        self._graph = graph
        self._variables = variables
        self._functions = functions
        self._tokens: deque[str] = deque()

    def define(self, name: str, text: str) -> None:
        try:
            self._variables[name] = self.read(text)
        except NoKernelError:
            # OpenMM lets a definition refer to unknown names, so long as nothing uses it.
            self._variables.pop(name, None)

    def read(self, text: str) -> Node:
        self._tokens = deque([*_TOKEN.findall(text), "the end"])
        value = self._expression(0)
        self._expect("the end")
        return value

    def _expression(self, precedence: int) -> Node:
        value = self._operand()
        while self._tokens[0] in _OPERATORS and _OPERATORS[self._tokens[0]][0] >= precedence:
            _, right, combine = _OPERATORS[self._tokens.popleft()]
            value = combine(value, self._expression(right))
        return value

    def _operand(self) -> Any:
        token = self._tokens.popleft()
        if token == "-":
            return -self._expression(_NEGATION)
        if token == "(":
            return self._arguments()[0]
        if token.endswith("(") and token[:-1] in self._functions:
            return self._functions[token[:-1]](*self._arguments())
        if re.fullmatch(_NUMBER, token):
            return self._graph.wrap(float(token))
        if token not in self._variables:
            raise NoKernelError(f"unknown name {token!r}")
        value = self._variables[token]
        return value if isinstance(value, list) else self._graph.wrap(value)

    def _arguments(self) -> list[Node]:
        arguments = [self._expression(0)]
        while self._tokens[0] == ",":
            self._tokens.popleft()
            arguments.append(self._expression(0))
        self._expect(")")
        return arguments

    def _expect(self, token: str) -> None:
        if self._tokens.popleft() != token:
            raise NoKernelError(f"expected {token}")
