"""The table of a folder's results: one row for each molecule."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openmmfalcon.cli.outcome import Report
from openmmfalcon.errors import FalconError
from openmmfalcon.io.atomic import write_atomically

TABLE = "results.csv"
_NOT_RUN = {"status": "not run", "message": ""}
# Each column's place in a report.
_COLUMNS: dict[str, tuple[str | int, ...]] = {
    "status": ("status",),
    "free_energy_kj_per_mol": ("free_energy", "value"),
    "free_energy_error": ("free_energy", "error"),
    "mean_energy_kj_per_mol": ("mean_energy", "value"),
    "mean_energy_error": ("mean_energy", "error"),
    "main_conformer_population": ("conformers", 0, "population"),
    "main_conformer_error": ("conformers", 0, "population_error"),
    "draws": ("diagnostics", "draws"),
    "ess": ("diagnostics", "ess"),
    "particles": ("input", "particles"),
    "temperature_k": ("settings", "temperature"),
    "solvent": ("input", "solvent"),
    "seconds": ("seconds",),
    "message": ("message",),
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def table_row(name: str, report: Report | None) -> dict[str, Any]:
    """None marks what is unknown or refused."""
    return {"molecule": name} | {column: _at(report or _NOT_RUN, place) for column, place in _COLUMNS.items()}


def write_table(path: Path, reports: Mapping[str, Report | None]) -> None:
    """Text is quoted, and gets a leading apostrophe where a spreadsheet would run it as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["molecule", *_COLUMNS])
    for name, report in reports.items():
        cells = table_row(name, report).values()
        writer.writerow(f"'{c}" if isinstance(c, str) and c.startswith(_FORMULA_STARTS) else c for c in cells)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def check_table_is_ours(path: Path) -> None:
    """Refuse to replace another program's file of the same name."""
    if path.exists() and b"main_conformer_population" not in path.read_bytes():
        raise FalconError(f"{path} is not a table of this command, and would be lost. Give --output another folder.")


def _at(value: Any, place: tuple[str | int, ...]) -> Any:
    for key in place:
        if not value:
            return None
        value = value[key] if isinstance(key, int) else value.get(key)
    return value
