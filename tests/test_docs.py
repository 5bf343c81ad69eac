"""The manual against the code: its links, paths, signatures, commands and Python blocks."""

import argparse
import contextlib
import inspect
import re
import shlex
from pathlib import Path

import openmm
import pytest
from openmm import app

import openmmfalcon
from openmmfalcon import Ensemble, FalconSampler, Surface, TorsionBias, plots
from openmmfalcon.cli.parser import make_parser

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
FENCED = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page, language):
    """Each block's code, and whether it can run here."""
    return [(code, not excuse) for excuse, found, code in FENCED.findall(read(page)) if found == language]


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r'(?:\]\(|src=")([^)"]+)', FENCED.sub("", read(page))):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name if name else page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", read(page)), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def compact(text):
    """Without the differences between Python's own rendering of a signature and the manual's."""
    return re.sub(r"\s+|(?<=\d)_(?=\d)", "", text).replace("'", '"')


def signature(name, function, *, left_out=()):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", *left_out)]
    return f"{name}{inspect.Signature(bare)}"


def test_links_and_anchors_resolve():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in [*ROOT.glob("*.md"), *DOCS]
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_every_page_and_example_is_listed():
    assert not set(DOCS) - {file for file, _ in links(README)}
    assert not set((ROOT / "examples").glob("*.*")) - {file for file, _ in links(ROOT / "docs" / "api.md")}


def test_the_files_that_pages_and_messages_name_exist():
    package = ROOT / "openmmfalcon"
    folders = ["docs", "examples", "benchmarks", "scripts", "tests", "cpp", *(f.name for f in package.glob("[a-z]*/"))]
    pattern = re.compile(rf"(?<![\w/])(?:{'|'.join(folders)})/[\w/-]+\.(?:py|md|sh|pdb|cpp|h)\b")
    missing = [
        f"{source.name}: {name}"
        for source in [README, *DOCS, *package.rglob("*.py")]
        for name in pattern.findall(read(source))
        if not ((ROOT / name).exists() or (package / name).exists())
    ]
    assert not missing


def test_every_public_name_is_there_with_its_signature():
    expected = [name for name in openmmfalcon.__all__ if name != "__version__"]
    expected.append(signature("FalconSampler", FalconSampler))
    for owner in (FalconSampler, Ensemble, Surface, TorsionBias, plots):
        for name in getattr(owner, "__all__", None) or [name for name in vars(owner) if not name.startswith("_")]:
            member = getattr(owner, name)
            if name in ("batches", "sample_until"):
                shared = inspect.signature(FalconSampler.sample).parameters.keys() - {"n"}
                expected.append(signature(name, member, left_out=shared).removesuffix(")") + ", ...)")
            else:
                expected.append(signature(name, member) if callable(member) else f"`{name}`")
    manual = compact("".join(map(read, DOCS)))
    assert not [each for each in expected if compact(each) not in manual]


def test_the_commands_parse_and_their_options_exist():
    parser = make_parser()
    lines = [line for page in DOCS for code, _ in blocks(page, "sh") for line in code.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("openmmfalcon ")]
    assert {parser.parse_args(command).command for command in commands} >= {"sample", "folder"}
    (choice,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    options = {option for each in choice.choices.values() for option in re.findall(r"--[a-z-]+", each.format_help())}
    assert options >= set(re.findall(r"`(--[a-z-]+)", read(ROOT / "docs" / "command-line.md")))


@pytest.fixture(scope="module")
def after_the_readme(examples_cache):
    """The names that the README's example leaves, and the few others that pages take for granted."""
    names = {}
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(ROOT):
        patch.setenv("OPENMMFALCON_CACHE", str(examples_cache))
        exec(blocks(README, "python")[0][0], names)
        system, pdb = names["system"], names["pdb"]
        names["sampler"] = FalconSampler(system, pdb.positions, topology=pdb.topology)
    names["simulation"] = app.Simulation(pdb.topology, system, openmm.LangevinMiddleIntegrator(300, 1, 0.001))
    names["simulation"].context.setPositions(pdb.positions)
    return names | {"positions": names["ensemble"].positions[:1000]}


@pytest.mark.parametrize("page", [page for page in DOCS if blocks(page, "python")], ids=lambda page: page.stem)
def test_the_python_blocks_run(page, after_the_readme, examples_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENMMFALCON_CACHE", str(examples_cache))
    monkeypatch.chdir(tmp_path)
    names = dict(after_the_readme)
    for code, can_run in blocks(page, "python"):
        compiled = compile(code, f"a block of {page.name}", "exec")
        if can_run:
            exec(compiled, names)
