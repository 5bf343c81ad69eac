"""Markdown tables, as docs/benchmarks.md shows them."""

from collections.abc import Iterable


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
