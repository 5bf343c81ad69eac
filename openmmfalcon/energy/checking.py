"""Decides whether single-precision energies and forces agree with the Context's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmfalcon.energy.contexts import Arrays

_ENERGY_TOLERANCE = 0.005  # kJ/mol
_FORCE_TOLERANCE = 1.0  # kJ/(mol nm), about a thousandth of a thermal force
_RELATIVE_FORCE_TOLERANCE = 2e-3
_ROUNDING = 1.5e-7  # about one unit in the last place of a float32
_CONCLUSIVE = 0.25  # kJ/mol: agreement proves little where rounding alone could exceed this
_CLASH_ALLOWANCE = 100.0


class Verdict(NamedTuple):
    agrees: bool
    conclusive: bool  # whether any conformation was sound enough to show a small error


def compare(positions: np.ndarray, found: Arrays, expected: Arrays) -> Verdict:
    """Compares energies, and forces if any were found. `expected` must hold the Context's forces.

    Rounding the coordinates x moves the energy by about ε‖F·x‖, which is large in a clash. The tolerance grows with
    it, so that a clash never condemns a right kernel, and such a conformation never counts as proof of one.
    """
    (energies, forces), (true_energies, true_forces) = found, expected
    assert true_forces is not None
    with np.errstate(all="ignore"):
        # Virtual sites' rows may hold anything. They bear no force, as do atoms whose place does not matter.
        bearing = np.ma.masked_array(positions, np.broadcast_to(~true_forces.any(2, keepdims=True), positions.shape))
        extent = np.ma.filled(bearing.ptp(axis=1).max(axis=1), 0.0)
        pull = np.linalg.norm(true_forces, axis=(1, 2))
        tolerance = _ENERGY_TOLERANCE + _ROUNDING * extent * pull
        sound = (tolerance < _CONCLUSIVE) & np.isfinite(true_energies)
        error = np.abs(energies - true_energies)
        # Overflow in a clash is no disagreement: the Context redoes such conformations.
        wrong = np.where(sound, ~(error <= tolerance), np.isfinite(error) & (error > _CLASH_ALLOWANCE * tolerance))
        if forces is not None:
            allowed = _FORCE_TOLERANCE * np.maximum(extent, 1) + _RELATIVE_FORCE_TOLERANCE * pull
            wrong |= sound & ~(np.abs(forces - true_forces).max((1, 2)) <= allowed)
    return Verdict(not wrong.any(), bool(sound.any()))


def sample_rows(energies: Tensor, count: int) -> Tensor:
    """At most `count` rows: half the lowest in energy, which are the soundest and weigh most, and half spread out."""
    if len(energies) <= count:
        return torch.arange(len(energies), device=energies.device)
    lowest = energies.nan_to_num(torch.inf, torch.inf, torch.inf).topk(count // 2, largest=False).indices
    spread = torch.from_numpy(np.linspace(0, len(energies) - 1, count // 2).astype(int))
    return torch.cat([lowest, spread.to(lowest.device)]).unique()


def repeats(a: Tensor, b: Tensor) -> bool:
    """Whether two scorings of the same conformations gave the same energies."""
    a, b = a.cpu().double(), b.cpu().double()
    finite = a.isfinite() & b.isfinite()
    return torch.allclose(a[finite], b[finite], rtol=1e-5, atol=0.01)
