"""Whether a sum of weighted terms rests on enough draws, and on a light enough tail, for an error bar."""

import math
from dataclasses import dataclass, replace

import numpy as np

from openmmfalcon.errors import HeavyTailError, UnreliableEstimateError
from openmmfalcon.inference.diagnostics import fit_tail
from openmmfalcon.inference.weights import effective_count

FEWEST_DRAWS = 20
FEWEST_FAMILIES = 5
# Beyond this Pareto index a sum converges too slowly for any practical number of draws.
MAX_TAIL_INDEX = 0.7
# What a tail may hide, as a share of its sum: with an index above that limit, and with any index.
HARMLESS_UNSEEN_SHARE = 0.03
MAX_UNSEEN_SHARE = 0.3

Z95 = 1.96
REMEDY = "Draw more samples, train for longer, or sample with refine=True."
_REMEDY_FOR_A_TAIL = "Sample with refine=True, or train for longer. More draws help only slowly."


@dataclass(frozen=True)
class Standard:
    """What a sum of weighted terms is held to.

    Attributes:
        fewest: effective draws.
        depth: terms in the tail fit, at least, where there are enough.
        leeway: standard errors by which the tail index may pass its limit.
    """

    fewest: int
    depth: int
    leeway: float


# A heavy tail overall means a region that the model all but misses, which can bias any estimate.
WHOLE = Standard(FEWEST_DRAWS, depth=80, leeway=-1)
STATE = replace(WHOLE, leeway=1)
# One side of a continuous variable's mean has about a third of the effective draws. Its terms reach down to zero,
# so that their bulk can pass for a heavy tail, and only what the tail may hide is judged.
SIDE = Standard(FEWEST_DRAWS // 2, depth=0, leeway=math.inf)


@dataclass(frozen=True)
class Support:
    """What a sum of weighted terms rests on.

    Attributes:
        total: the sum.
        families: the effective number of independent families in it.
        unseen: what its tail may hide.
        problem: why it cannot be trusted, or None.
        heavy: whether that is its tail.
    """

    total: float
    families: float
    unseen: float
    problem: str | None
    heavy: bool = False

    def require(self) -> None:
        if self.problem is not None:
            raise (HeavyTailError if self.heavy else UnreliableEstimateError)(self.problem)

    def acting_by(self, slope: float) -> "Support":
        """With `unseen` in the units of an estimate that changes with the sum at this slope."""
        return replace(self, unseen=self.unseen * slope)


def judge(terms: np.ndarray, sums: np.ndarray, family_count: int, subject: str, standard: Standard) -> Support:
    """`sums` are the terms added up by family, or `terms` itself if independent. Zeros may be left out of both."""
    total, families, tail = float(sums.sum()), effective_count(sums), fit_tail(sums, standard.depth)
    draws = families if sums is terms else effective_count(terms)
    # Where there are few families each is a whole population, and a quarter of them will do.
    fewest_families = min(standard.fewest, max(FEWEST_FAMILIES, family_count // 4))
    heavy = tail.index > MAX_TAIL_INDEX + standard.leeway * tail.index_error
    if not terms.any():
        flaw = "holds no draw with any weight"
    elif round(draws, 6) < standard.fewest:
        flaw = f"rests on {draws:.1f} effective draws, and an error bar needs {standard.fewest}"
    elif round(families, 6) < fewest_families:
        flaw = (
            f"rests on {families:.1f} independent draws or SMC populations (copies count once), "
            f"and an error bar needs {fewest_families}"
        )
    elif tail.unseen > (HARMLESS_UNSEEN_SHARE if heavy else MAX_UNSEEN_SHARE) * total:
        flaw = f"has a heavy tail (Pareto index {tail.index:.2f}): draws too rare to have been seen would move it"
        return Support(total, families, tail.unseen, f"{subject} {flaw}. {_REMEDY_FOR_A_TAIL}", heavy=True)
    else:
        return Support(total, families, tail.unseen, None)
    # A tail is to blame too where a handful of very many terms outweigh the rest.
    heavy = heavy and int(np.count_nonzero(terms)) > 100 * standard.fewest
    return Support(total, families, tail.unseen, f"{subject} {flaw}. {REMEDY}", heavy)


def widened(variance: float, sides: list[Support]) -> float:
    """The standard error, widened so that ± 1.96 errors is a 95% interval."""
    degrees = min(side.families for side in sides) - 1
    # Bessel's correction, and the first term of Student's quantile over the normal one.
    widening = math.sqrt(1 + 1 / degrees) * (1 + (Z95**2 + 1) / (4 * degrees))
    return math.hypot(widening * math.sqrt(variance), *(side.unseen for side in sides))
