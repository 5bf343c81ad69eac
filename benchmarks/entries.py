"""Times every public entry, from Python and from the command line, small and large, with its peak memory.

Times are by the wall clock. A call's memory is its peak above what the process held before, result included, and is
left out below 1 MB. The model comes from the cache, and is trained first if it is not there; `peptides.py` times that.
"""

import argparse
import logging
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import openmm
import torch
from alanines import NAMES_HELP, Peptide
from entries_calls import Calls, Entry
from entries_meter import Cost, of_call, of_python
from openmm import app, unit
from tables import print_table

from openmmfalcon import FalconSampler, UnreliableEstimateError

_SIZES = (1, 10_000, 100_000, 1_000_000, 10_000_000)
_SMALL, _MOST_BY_COMMAND, _DRAWS_ON_TWO_CORES = 10_000, 1_000_000, 500_000
_BASELINE = "import torch, openmm"
_FIRST_DRAWS = """
import sys
from openmm import XmlSerializer, app
from openmmfalcon import FalconSampler
system, pdb = XmlSerializer.deserialize(open(sys.argv[1]).read()), app.PDBFile(sys.argv[2])
FalconSampler(system, pdb.positions, topology=pdb.topology, temperature=float(sys.argv[3]), seed=0).sample(1000)
"""

Row = dict[int, Cost | None]  # None is a refusal.


def time_sized_calls(calls: Calls, sizes: list[int]) -> dict[str, Row]:
    rows: dict[str, Row] = defaultdict(dict)
    # First calls import and compile, so the results of a first round are overwritten.
    for n in (_SMALL, *sizes):
        print(f"n = {n:,}", file=sys.stderr)
        rows["`sample(n)`"][n], ensemble = of_call(partial(calls.sampler.sample, n, refine=False))
        for name, entry in (calls.of_sampler(ensemble) | calls.of_ensemble(ensemble)).items():
            row = rows[name]
            if entry.least <= n <= entry.most:
                row[n] = _cost(entry)
    return rows


def time_processes(peptide: Peptide, folder: Path, sizes: list[int]) -> tuple[dict[str, Cost], Row]:
    """Fresh processes of a fixed size, and the `sample` command at each size."""
    molecule = folder / "molecules" / "peptide"
    molecule.mkdir(parents=True)
    system, start = molecule / "system.xml", molecule / "start.pdb"
    system.write_text(openmm.XmlSerializer.serialize(peptide.system))
    app.PDBFile.writeFile(peptide.topology, peptide.positions * unit.nanometer, str(start))
    command = partial(of_python, "-m", "openmmfalcon")
    options = ("-q", "-T", peptide.temperature, "--seed", 0)
    fixed = {
        "`import torch, openmm`": of_python("-c", _BASELINE, repeats=3),
        "`import openmmfalcon`": of_python("-c", "import openmmfalcon", repeats=3),
        "`from openmmfalcon import FalconSampler`": of_python("-c", "from openmmfalcon import FalconSampler"),
        "import, cache hit and `sample(1000)`": of_python(
            "-c", _FIRST_DRAWS, system, start, peptide.temperature, repeats=3
        ),
        "`openmmfalcon --help`": command("--help", repeats=3),
        "`openmmfalcon inspect`": command("inspect", molecule),
        "`openmmfalcon folder`, one molecule": command("folder", molecule.parent, *options, "-o", folder / "table"),
    }
    sample = partial(command, "sample", molecule, *options, "-o", folder / "results", "--overwrite", "-n")
    return fixed, {n: sample(n) for n in sizes if _SMALL <= n <= _MOST_BY_COMMAND}


def two_cores_against_one(sampler: FalconSampler, n: int) -> str:
    allowed, rates = torch.get_num_threads(), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        rates.append(n / of_call(partial(sampler.sample, n, refine=False))[0].seconds)
    torch.set_num_threads(allowed)
    return f"{rates[0]:,.0f} draws a second on one core and {rates[1]:,.0f} on two: {rates[1] / rates[0]:.2f}×."


def growth(row: Row) -> str:
    """The factors in time and in memory over the last tenfold step in n."""
    costs = [cost for n, cost in sorted(row.items()) if cost and n >= _SMALL]
    if len(costs) < 2:
        return ""
    small, large = costs[-2:]
    memory = f", {large.megabytes / small.megabytes:.1f}×" if small.megabytes >= 1 else ""
    return f"{large.seconds / small.seconds:.1f}×{memory}"


def _cost(entry: Entry) -> Cost | None:
    try:
        return [of_call(entry.call)[0] for _ in range(entry.runs)][-1]
    except UnreliableEstimateError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="ace_ala_nme", help=NAMES_HELP)
    parser.add_argument("--largest", type=float, default=_SIZES[-1], choices=_SIZES[1:], help="the most draws")
    options = parser.parse_args()
    logging.getLogger("openmmfalcon").setLevel(logging.WARNING)
    peptide, sizes = Peptide.named(options.name), [n for n in _SIZES if n <= options.largest]
    print(f"{options.name}, {len(peptide.positions)} atoms, {torch.get_num_threads()} thread(s)")
    with tempfile.TemporaryDirectory() as folder:
        calls = Calls(peptide, Path(folder))
        processes, by_command = time_processes(peptide, Path(folder), sizes)
        print_table(["fresh process", "time, memory"], processes.items())
        print_table(
            ["call", "time, memory"], [(name, of_call(call)[0]) for name, call in calls.of_fixed_size().items()]
        )
        rows = time_sized_calls(calls, sizes) | {"`openmmfalcon sample -n`": by_command}
    print_table(
        ["n", *(f"{n:,}" for n in sizes), "last tenfold step"],
        ([name, *(row.get(n, " ") or "refused" for n in sizes), growth(row)] for name, row in rows.items()),
    )
    print(f"\n{two_cores_against_one(calls.sampler, min(sizes[-1], _DRAWS_ON_TWO_CORES))}")


if __name__ == "__main__":
    main()
