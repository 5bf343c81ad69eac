"""The order of docs/architecture.md, checked on the source so that imports which seldom run count too."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = "openmmfalcon"
# From the bottom up. A module may import from its own row and from earlier ones.
LAYERS = [
    "errors optional version arguments machine progress",
    "flow",
    "molecule energy",
    "model",
    "inference",
    "training io",
    "sampler ensemble batched_energy analysis bias architectures contents ensemble_file estimate keeper new_target "
    "plots precision provenance quantities reweighting reweighting_attempts seeding summary",
    "__init__",
    "cli __main__",
]
RANKS = {name: rank for rank, row in enumerate(LAYERS) for name in row.split()}
IMPORTERS = ("import_module", "__import__", "import_optional")
# The package's lazy public names, and the helper whose callers are checked in its place.
MAY_COMPUTE_NAMES = (f"{ROOT}.__init__", f"{ROOT}.optional")


def imports_in(node, package, runs=True):
    """Each imported name, and whether the import ever runs. A name that is computed is None."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, runs) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{base}.{alias.name}", runs) for alias in node.names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in IMPORTERS:
        yield written_name(node, package), runs
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, package, runs and not (is_for_types and child in node.body))


def written_name(call, package):
    """The module that a call imports. Of a name in another package, the start is enough."""
    match call.args:
        case [ast.Constant(name), *_]:
            return resolve_name(name, package)
        case [ast.JoinedStr([ast.Constant(start), *_]), *_] if not start.startswith((ROOT, ".")):
            return start
    return None


def rank_of(module):
    return RANKS.get(module.split(".")[1])


def faults(sources):
    """What breaks the order. `sources` holds each file's text by its dotted name, in which `__init__` is written."""

    def file_of(name):
        """The file of the package that defines a dotted name."""
        found = sources.keys() & {name, f"{name}.__init__"}
        return found.pop() if found else file_of(name.rpartition(".")[0])

    inner, outer = {module: set() for module in sources}, {module: set() for module in sources}
    for module, text in sources.items():
        if rank_of(module) is None:
            yield f"{module} is in no layer: add it to LAYERS"
            continue
        for name, runs in imports_in(ast.parse(text), module.rpartition(".")[0]):
            if name is None:
                yield from [f"{module} imports a computed name"] * (module not in MAY_COMPUTE_NAMES)
            elif name.split(".")[0] != ROOT:
                outer[module].add(name.split(".")[0])
            elif (rank_of(other := file_of(name)) or 0) > rank_of(module):
                yield f"{module} imports upwards: {name}"
            elif runs:
                inner[module].add(other)
    try:
        order = list(graphlib.TopologicalSorter(inner).static_order())
    except graphlib.CycleError as error:
        yield f"these import each other: {error.args[1]}"
        return
    for module in order:
        outer[module] = outer[module].union(*(outer[other] for other in inner[module]))
        if rank_of(module) == RANKS["flow"] and any(name.startswith("openmm") for name in outer[module]):
            yield f"{module} needs OpenMM"


def test_the_package_keeps_its_order():
    top = Path(__file__).parents[1]
    sources = {
        ".".join(path.relative_to(top).with_suffix("").parts): path.read_text(encoding="utf-8")
        for path in (top / ROOT).rglob("*.py")
    }
    assert list(faults(sources)) == []
    assert {module.split(".")[1] for module in sources} == set(RANKS)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"model.a": "import openmmfalcon.sampler"}, "upwards"),
        ({"model.a": "import openmmfalcon"}, "upwards"),
        ({"model.a": "from openmmfalcon import sampler"}, "upwards"),
        ({"sampler": "from openmmfalcon import Ensemble"}, "upwards"),
        ({"model.a": "def f():\n from openmmfalcon.sampler import X"}, "upwards"),
        ({"model.a": "if TYPE_CHECKING:\n from openmmfalcon.sampler import X"}, "upwards"),
        ({"model.a": "from ..sampler import X"}, "upwards"),
        ({"model.__init__": "from .. import sampler"}, "upwards"),
        ({"model.a": "importlib.import_module('openmmfalcon.sampler')"}, "upwards"),
        ({"model.a": "import_module('..sampler', __package__)"}, "upwards"),
        ({"model.a": "__import__(name)"}, "computed"),
        ({"model.a": "import_optional(f'openmmfalcon.{name}')"}, "computed"),
        ({"tools.a": ""}, "no layer"),
        ({"flow.a": "def f():\n from openmm import unit"}, "OpenMM"),
        ({"flow.a": "from openmmfalcon import errors", "errors": "import openmm"}, "OpenMM"),
        ({"model.a": "from . import b", "model.b": "def f():\n import openmmfalcon.model.a"}, "each other"),
        ({"model.a": "from . import b", "model.b": "if TYPE_CHECKING:\n pass\nelse:\n from . import a"}, "each other"),
        ({"model.a": "from . import b", "model.b": "if TYPE_CHECKING:\n from . import a"}, None),
        ({"sampler": "from .model.a import X\nimport_module(f'cuda.{name}')"}, None),
    ],
)
def test_each_kind_of_fault_is_found(changes, fault):
    files = dict.fromkeys(["__init__", "errors", "model.__init__", "model.a", "sampler"], "") | changes
    found = list(faults({f"{ROOT}.{name}": text for name, text in files.items()}))
    assert [fault in each for each in found] == [True] * bool(fault), found
