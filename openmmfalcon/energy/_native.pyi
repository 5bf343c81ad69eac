import numpy as np

OPERATIONS: dict[str, str]  # each name's formula in C++, in the order of their numbers
INSTRUCTION_SETS: list[str]
ENERGY_SLOT: int
ORIGIN_SLOT: int
POSITION_SLOT: int

class Stage:
    """A program of rows (code, target, a, b, c) and its terms: uint32 slots and float32 constants, a row each."""

    def __init__(
        self,
        instructions: list[list[int]],
        registers: int,
        slots: np.ndarray,
        constants: np.ndarray,
        table: np.ndarray,
        /,
    ) -> None: ...

def run_stages(
    stages: list[Stage],
    particles: int,
    slots: int,
    positions: np.ndarray,
    with_forces: bool,
    threads: int,
    instruction_set: str,
    /,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Float64 energies and, in the dtype of the (B, N, 3) positions, forces."""

def run_contexts(
    library: str, contexts: list[int], particles: int, positions: np.ndarray, with_forces: bool, /
) -> tuple[np.ndarray, np.ndarray | None]:
    """The same in float64, from the Contexts at these addresses, on one thread each."""
