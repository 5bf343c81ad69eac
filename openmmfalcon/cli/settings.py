"""What the user asked of each molecule."""

from dataclasses import dataclass, field
from typing import Any

SOLVENTS = ("vacuum", "obc1", "obc2", "gbn", "gbn2", "hct")
CONSTRAINTS = ("none", "hbonds", "allbonds")
TRAJECTORY_FORMATS = ("dcd", "xtc", "pdb")


@dataclass(frozen=True)
class Settings:
    """The command's options and their defaults. All are JSON values, and paths are absolute."""

    forcefield: list[str] = field(default_factory=list)
    gromacs_include: str | None = None
    solvent: str | None = None
    constraints: str | None = None
    temperature: float = 300.0
    hold: list[list[int | str]] = field(default_factory=list)
    free: list[list[int | str]] = field(default_factory=list)
    draws: int = 100_000
    seed: int | None = None
    refine: str = "auto"
    steps: int | None = None
    architecture: Any = "internal"
    energy: Any = "auto"
    model: str | None = None
    train_for: float | None = None
    train_on: list[str] = field(default_factory=list)
    frames: int = 1000
    format: str = "dcd"
    plots: bool = True
    time_limit: float | None = None
    cache: bool = True
    device: str | None = None
    threads: int | None = None
