"""Reverse-mode differentiation of expression graphs."""

import math
from collections.abc import Callable, Iterable

from openmmfalcon.energy.expression import Node, Value, ancestry

Adjoints = dict[Node, Node]

# The derivatives of y = op(a, b) by each argument.
_PARTIALS: dict[str, Callable[..., tuple[Value, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "mul": lambda y, a, b: (b, a),
    "recip": lambda y, a: (-y * y,),
    "sqrt": lambda y, a: (0.5 / y,),
    "abs": lambda y, a: (a.apply("if_nonnegative", 1.0, -1.0),),
    "min": lambda y, a, b: ((a - b).apply("if_nonnegative", 0.0, 1.0), (a - b).apply("if_nonnegative", 1.0, 0.0)),
    "max": lambda y, a, b: ((a - b).apply("if_nonnegative", 1.0, 0.0), (a - b).apply("if_nonnegative", 0.0, 1.0)),
    "exp": lambda y, a: (y,),
    "log": lambda y, a: (1 / a,),
    "pow": lambda y, a, b: (b * a ** (b - 1), y * a.apply("log")),
    "sin": lambda y, a: (a.apply("cos"),),
    "cos": lambda y, a: (-a.apply("sin"),),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "tanh": lambda y, a: (1 - y * y,),
    "erf": lambda y, a: ((-a * a).apply("exp") * (2 / math.sqrt(math.pi)),),
    "erfc": lambda y, a: ((-a * a).apply("exp") * (-2 / math.sqrt(math.pi)),),
    "opaque": lambda y, a: (1.0,),
}


def gradient(seeds: Iterable[tuple[Node, Node]]) -> Adjoints:
    """For pairs (y, w), the sum of w·∂y/∂s for every slot s that it depends on."""
    by_slot: Adjoints = {}
    choices: dict[Node, Adjoints] = {}
    while seeds := list(seeds):
        reached, seeds = _sweep(seeds, choices), []
        for node, adjoint in reached.items():
            if node.op == "slot":
                _accumulate(by_slot, node, adjoint)
            else:
                # Hiding the common factor leaves one fused multiply-add for each Cartesian component.
                seeds += [(source, (adjoint * common).opaque() * own) for source, common, own in node.data]
    return by_slot


def _sweep(seeds: list[tuple[Node, Node]], choices: dict[Node, Adjoints]) -> Adjoints:
    """Carries the seeds back as far as slots and geometric measures."""
    adjoints: Adjoints = {}
    for node, seed in seeds:
        _accumulate(adjoints, node, seed)
    for node in reversed(ancestry(adjoints, lambda node: () if node.op == "measure" else node.args)):
        if node not in adjoints:
            continue
        if node.op in _PARTIALS:
            for argument, partial in zip(node.args, _PARTIALS[node.op](node, *node.args), strict=True):
                if not argument.is_constant:
                    _accumulate(adjoints, argument, adjoints[node] * partial)
        elif node.op in ("select", "if_nonnegative"):
            for source, derivative in _of_choice(node, choices).items():
                _accumulate(adjoints, source, adjoints[node] * derivative)
    return {node: adjoint for node, adjoint in adjoints.items() if node.op in ("slot", "measure")}


def _of_choice(node: Node, choices: dict[Node, Adjoints]) -> Adjoints:
    """Chooses between the branches' whole derivatives: zero times the unchosen one would let its NaN through."""
    if node not in choices:
        condition, *branches = node.args
        first, second = (_sweep([(branch, node.graph.wrap(1.0))], choices) for branch in branches)
        choices[node] = {
            source: condition.apply(node.op, first.get(source, 0.0), second.get(source, 0.0))
            for source in first | second
        }
    return choices[node]


def _accumulate(adjoints: Adjoints, node: Node, amount: Node) -> None:
    if not amount.equals(0):
        adjoints[node] = adjoints[node] + amount if node in adjoints else amount
