"""Counts how often the 95% intervals of one trained model hold the truth, with plain weights and with SMC.

The truth is one plain draw, large enough that its error is far below that of a repeat. The ratio is printed.
"""

import argparse

import mdtraj
import numpy as np
from alanines import NAMES_HELP, Peptide, left_handed
from molecules import peptide
from openmm import app, unit

from openmmfalcon import Ensemble, UnreliableEstimateError

QUESTIONS = ("free energy", "mean energy", "population of a rare state")
PROLINE = "ace_pro_nme"


def rare_state(ensemble: Ensemble) -> np.ndarray:
    """A cis peptide bond before proline, or else the last φ > 0."""
    frames = ensemble.to_mdtraj()
    if frames.topology.residue(1).name == "PRO":
        omega = [frames.topology.residue(i).atom(name).index for i, name in ((0, "CH3"), (0, "C"), (1, "N"), (1, "CA"))]
        return abs(mdtraj.compute_dihedrals(frames, [omega])[:, 0]) < np.pi / 2
    return left_handed(ensemble)[-1]


def answers(ensemble: Ensemble) -> np.ndarray:
    """(2, questions): values and errors, with NaN for a refusal."""
    questions = (
        ensemble.free_energy,
        lambda: ensemble.average(ensemble.potential_energies),
        lambda: ensemble.average(rare_state(ensemble)),
    )
    table = np.full((2, len(questions)), np.nan)
    for column, ask in enumerate(questions):
        try:
            estimate = ask()
        except UnreliableEstimateError:
            continue
        table[:, column] = [x._value if unit.is_quantity(x) else x for x in (estimate.value, estimate.error)]
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["ace_ala_nme", "ala3", PROLINE], help=f"{PROLINE}, {NAMES_HELP}")
    parser.add_argument("-n", type=int, default=4096, help="draws in each repeat")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--truth", type=int, default=1_000_000, help="draws for the truth")
    parser.add_argument("--plain", action="store_true", help="leave out SMC")
    parser.add_argument("--cache", action="store_true", help="keep and reuse the models")
    options = parser.parse_args()
    for name in options.names:
        molecule = (
            Peptide(*peptide("ACE PRO NME", constraints=app.HBonds), 300) if name == PROLINE else Peptide.named(name)
        )
        sampler = molecule.sampler(seed=0, cache=options.cache)
        truth, truth_error = answers(sampler.sample(options.truth, refine=False))
        for refine in (False,) if options.plain else (False, True):
            repeats = [answers(sampler.sample(options.n, refine=refine)) for _ in range(options.repeats)]
            values, errors = np.stack(repeats, 1)
            held, refused = (abs(values - truth) <= 1.96 * errors).sum(0), np.isnan(values).sum(0)
            ratios = truth_error / np.nanmedian(errors, 0)
            for question, count, refusals, ratio in zip(QUESTIONS, held, refused, ratios, strict=True):
                print(
                    f"{name:14}{'SMC' if refine else 'plain':7}{question:30}{count} of {options.repeats} held, "
                    f"{refusals} refused; the truth has {ratio:.2f} of a repeat's error",
                    flush=True,
                )


if __name__ == "__main__":
    main()
