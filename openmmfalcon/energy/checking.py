"""Decides whether single-precision energies and forces agree with the Context's."""

from typing import NamedTuple

import numpy as np

from openmmfalcon.energy.kernels import Scores

_ENERGY_TOLERANCE = 0.005  # kJ/mol
_FORCE_TOLERANCE = 1.0  # kJ/(mol nm), about a thousandth of a thermal force
_RELATIVE_FORCE_TOLERANCE = 2e-3
_ROUNDING = 1.5e-7  # about one unit in the last place of a float32
_CONCLUSIVE = 0.25  # kJ/mol: agreement proves little where rounding alone could exceed this
_CLASH_ALLOWANCE = 100.0


class Verdict(NamedTuple):
    agrees: bool
    conclusive: bool  # whether any conformation was sound enough to show a small error


def compare(positions: np.ndarray, found: Scores, expected: Scores) -> Verdict:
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
