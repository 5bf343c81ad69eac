"""Distances, angles and dihedrals as expression nodes.

Their derivatives are written by hand, which is shorter than what differentiation gives and finite for atoms in a
line. Each is a list of (source, common, own): the measure's derivative by `source` is common·own.
"""

from collections.abc import Sequence

from openmmfalcon.energy.expression import Node, Value

Vector = Sequence[Node]
_TINY = 1e-24  # nm⁴: stands in for the squared area between two parallel bonds


def distance(p: Vector, q: Vector) -> Node:
    d = _difference(q, p)
    return _measure(_dot(d, d), [(d, 2.0, d)]).apply("sqrt")


def angle(p: Vector, q: Vector, r: Vector) -> Node:
    """θ = atan2(|a×b|, a·b) for the bonds a and b from q. Unlike an arccosine it is accurate near 0 and π."""
    a, b = _difference(p, q), _difference(r, q)
    normal = _cross(a, b)
    area = _dot(normal, normal).apply("max", _TINY).apply("sqrt")
    return _measure(
        area.apply("atan2", _dot(a, b)),
        [(a, 1 / (_dot(a, a) * area), _cross(a, normal)), (b, 1 / (_dot(b, b) * area), _cross(normal, b))],
    )


def dihedral(p: Vector, q: Vector, r: Vector, s: Vector) -> Node:
    """θ = atan2(|b| a·n, m·n) for successive bonds a, b, c, with m = a×b and n = b×c."""
    a, b, c = _difference(q, p), _difference(r, q), _difference(s, r)
    m, n = _cross(a, b), _cross(b, c)
    length = _dot(b, b).apply("sqrt")
    by_a, by_c = (length / _dot(normal, normal).apply("max", _TINY) for normal in (m, n))
    along_a, along_c = by_a * _dot(a, b), by_c * _dot(c, b)
    by_b = [along_a * i + along_c * j for i, j in zip(m, n, strict=True)]
    return _measure(
        (length * _dot(a, n)).apply("atan2", _dot(m, n)), [(a, by_a, m), (b, -1 / _dot(b, b), by_b), (c, by_c, n)]
    )


def _measure(value: Node, derivatives: list[tuple[Vector, Value, Vector]]) -> Node:
    if value.is_constant:
        return value
    components = [
        (source, common, own)
        for sources, common, direction in derivatives
        for source, own in zip(sources, direction, strict=True)
    ]
    return value.graph.node("measure", (value,), components)


def _difference(a: Vector, b: Vector) -> Vector:
    return [i - j for i, j in zip(a, b, strict=True)]


def _dot(a: Vector, b: Vector) -> Node:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _cross(a: Vector, b: Vector) -> Vector:
    return [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
