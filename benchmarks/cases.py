"""Run a folder of cases from an empty cache, and compare each with an answer from OpenMM alone.

A case is a folder with system.xml and start.pdb. Its answer is its entry in FOLDER/references.json, or else an
independent run (reference.py). z is the difference in combined standard errors. The exit status is 1 if a case
crashes or has |z| > 4; a refusal is a result, not a failure.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from case_files import START_FILE, SYSTEM_FILE, Case, case_names
from openmm import unit
from reference_molecule import State

import openmmfalcon

LARGEST_Z = 4
Record = dict[str, Any]


def compare(name: str, ensemble: "openmmfalcon.Ensemble", values: np.ndarray, expected: list[float]) -> Record:
    """The ensemble's average of `values` against `expected`, both as [value, standard error]."""
    try:
        estimate = ensemble.average(values)
    except openmmfalcon.UnreliableEstimateError as error:
        return {"name": name, "reference": expected, "unreliable": str(error)}
    found = [float(estimate.value), float(estimate.error)]
    z = (found[0] - expected[0]) / math.hypot(found[1], expected[1])
    return {"name": name, "found": found, "reference": expected, "z": z}


def compare_state(ensemble: "openmmfalcon.Ensemble", positions: np.ndarray, state: Record) -> Record:
    """Also the standard error of the free energy −ln(p / (1 − p)) of the state against the rest, in kT."""
    inside = State(state["name"], state["atoms"], state["degrees"]).holds(positions)
    result = compare(state["name"], ensemble, inside, state["population"])
    if "found" in result:
        population, error = result["found"]
        result["free_energy_error"] = error / (population * (1 - population)) if 0 < population < 1 else math.inf
    return result


def compare_all(ensemble: "openmmfalcon.Ensemble", reference: Record) -> list[Record]:
    """Every quantity that the reference has converged."""
    if not reference.get("converged", True):
        return []
    energies = ensemble.potential_energies.value_in_unit(unit.kilojoule_per_mole)
    positions = ensemble.positions.value_in_unit(unit.nanometer)
    states = [state for state in reference["states"] if state.get("converged", True)]
    return [
        compare("mean energy in kJ/mol", ensemble, energies, reference["mean_energy"]),
        *(compare_state(ensemble, positions, state) for state in states),
    ]


def run_case(case: Case, seed: int, options: argparse.Namespace) -> Record:
    system, structure = case.load()
    row: Record = {"atoms": system.getNumParticles(), "temperature": case.temperature, "seed": seed}
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, OPENMMFALCON_CACHE=cache):
        started = time.perf_counter()
        try:
            ensemble = openmmfalcon.FalconSampler(
                system, structure.positions, topology=structure.topology, temperature=case.temperature, seed=seed
            ).sample(options.n)
        except openmmfalcon.FalconError as error:
            return row | {"seconds": time.perf_counter() - started, "refused": str(error)}
        row |= {"seconds": time.perf_counter() - started, "ess_fraction": float(ensemble.ess_fraction)}
    given = case.given_reference()
    if reference := given or case.own_reference(options.references, options.reference_seconds):
        row["source"] = "references.json" if given else "own run"
        row["quantities"] = compare_all(ensemble, reference)
        row["unconverged"] = 1 + len(reference["states"]) - len(row["quantities"])
    return row


def describe_quantity(quantity: Record) -> str:
    found, expected = ("{:.4g} ± {:.2g}".format(*quantity[key]) for key in ("found", "reference"))
    free_energy = f" (± {quantity['free_energy_error']:.3f} kT)" if "free_energy_error" in quantity else ""
    return f"{quantity['name']}: {found}{free_energy} against {expected}"


def describe_agreement(row: Record) -> str:
    if "source" not in row:
        return "no reference"
    compared = [quantity for quantity in row["quantities"] if "z" in quantity]
    parts = [f"{row['source']}, {len(compared)} compared, {row['unconverged']} unconverged"]
    parts += [f"no estimate for {quantity['name']}" for quantity in row["quantities"] if "unreliable" in quantity]
    if compared:
        worst = max(compared, key=lambda quantity: abs(quantity["z"]))
        parts.insert(0, f"z {worst['z']:+.1f} {describe_quantity(worst)}")
        loosest = max(compared, key=lambda quantity: quantity.get("free_energy_error", 0))
        if loosest is not worst and "free_energy_error" in loosest:
            parts.append(f"least precise is {describe_quantity(loosest)}")
    return "; ".join(parts)


def describe(row: Record) -> str:
    if "crashed" in row:
        return f"CRASHED: {row['crashed']}"
    outcome = (
        f"refused: {row['refused']}" if "refused" in row else f"{row['ess_fraction']:.3f}  {describe_agreement(row)}"
    )
    return f"{row['atoms']:5d} {row['seconds']:7.1f}  {outcome}"


def has_failed(row: Record) -> bool:
    return "crashed" in row or any(not abs(each.get("z", 0)) <= LARGEST_Z for each in row.get("quantities", []))


def run_cases(cases: list[Case], options: argparse.Namespace) -> int:
    print(f"{'case':24} atoms seconds  ESS    agreement", flush=True)
    rows = []
    for case in cases:
        for seed in range(options.seed, options.seed + options.repeats):
            try:
                row = run_case(case, seed, options)
            except Exception as error:  # one broken case must not cost the others their rows
                traceback.print_exc()
                row = {"seed": seed, "crashed": repr(error)}
            rows.append({"case": case.folder.name} | row)
            print(f"{case.folder.name:24} {describe(row)}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    return int(any(map(has_failed, rows)))


def describe_reference(case: Case, options: argparse.Namespace) -> str:
    if case.given_reference():
        return "in references.json"
    try:
        reference = case.own_reference(options.references, options.reference_seconds)
    except ValueError as error:
        return f"skipped: {error}"
    if reference is None:
        return "skipped: give --reference-seconds"
    states = [state["converged"] for state in reference["states"]]
    return (
        f"{reference['picoseconds']:.0f} ps at {len(reference['temperatures'])} temperatures; "
        "mean energy {:.2f} ± {:.2f} kJ/mol; ".format(*reference["mean_energy"])
        + (f"{sum(states)} of {len(states)} states converged" if reference["converged"] else "not converged")
    )


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def temperature_setting(text: str) -> tuple[str, float]:
    name, _, kelvin = text.rpartition("=")
    if not 0 < float(kelvin) < math.inf:
        raise ValueError(text)
    return name, float(kelvin)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("names", nargs="*", help="the cases to run (default: all, smallest first)")
    add("-n", type=positive_integer, default=100_000, help="draws per run (default: %(default)s)")
    add("--repeats", type=positive_integer, default=1, help="independent trainings per case")
    add("--seed", type=int, default=0, help="the first training's seed")
    add(
        "--temperature",
        type=temperature_setting,
        action="append",
        default=[("", 300.0)],
        metavar="[CASE=]KELVIN",
        help="for all cases (default: 300) or for one; may be repeated",
    )
    add("--json", type=Path, metavar="FILE", help="write every comparison here")
    add(
        "--references",
        type=Path,
        default=Path(__file__).resolve().parents[1] / "build" / "references",
        metavar="DIR",
        help="where independent runs are stored and reused (default: build/references)",
    )
    add(
        "--reference-seconds",
        type=float,
        metavar="SECONDS",
        help="processor time per independent run, or 0 for no new runs (default: 20 to 24 atoms, 60 to 40, then 0)",
    )
    add("--references-only", action="store_true", help="make the independent runs and sample nothing")
    options = parser.parse_intermixed_args()

    names, temperatures = case_names(options.folder), dict(options.temperature)
    if not names:
        parser.error(f"no folder in {options.folder} has both {SYSTEM_FILE} and {START_FILE}")
    if unknown := {*options.names, *temperatures} - {*names, ""}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}. Choose from: {', '.join(names)}")
    cases = [Case(options.folder / name, temperatures.get(name, temperatures[""])) for name in options.names or names]
    if not options.references_only:
        return run_cases(cases, options)
    for case in cases:
        print(f"{case.folder.name:24} {describe_reference(case, options)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
