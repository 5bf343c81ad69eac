import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "openmmfalcon"
PUBLIC = 6
LAYERS = {"errors": 0, "optional": 0, "flow": 1, "molecule": 2, "energy": 2, "model": 3, "inference": 4}
LAYERS |= {"training": 5, "io": 5, "cli": PUBLIC + 1, "__main__": PUBLIC + 1}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for module in imported_modules(path):
            package, layer, *_ = [*module.split("."), ""]
            assert not (own == "flow" and package == "openmm"), path
            if package == "openmmfalcon":
                assert LAYERS.get(layer, PUBLIC) <= LAYERS.get(own, PUBLIC), f"{path} imports {module}"
