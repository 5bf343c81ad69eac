"""Everything that an ensemble holds, and how merging and resampling change it."""

from dataclasses import dataclass, replace

import numpy as np
from openmm import app

from openmmfalcon import arguments
from openmmfalcon.errors import FalconError
from openmmfalcon.inference.copies import Parent, ResampledEstimator
from openmmfalcon.inference.diagnostics import ModelDiagnostics
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.inference.weights import Draws, concatenate
from openmmfalcon.provenance import Provenance


@dataclass(frozen=True, eq=False)
class Source:
    """The target that draws were reweighted from, and the (n,) weights that they had there."""

    origin: str
    temperature: float
    log_weights: np.ndarray
    signs: np.ndarray


@dataclass(frozen=True, eq=False)
class Contents:
    """What `Ensemble.save` writes.

    Attributes:
        temperature: In K.
        origin: Names the target: the energy function, the temperature and the held configuration.
        streams: Names the random streams that made the draws.
        parent: Set for resampled draws.
        source: Set for reweighted draws.
    """

    draws: Draws
    temperature: float
    topology: app.Topology
    origin: str
    streams: frozenset[str]
    model: ModelDiagnostics
    provenance: Provenance | None = None
    parent: Parent | None = None
    source: Source | None = None

    def estimator(self) -> Estimator:
        if self.parent is None:
            return Estimator(self.draws, self.model.unseen_share(len(self.draws)))
        return ResampledEstimator(self.draws, self.parent)


def subset(contents: Contents, rows: np.ndarray) -> Contents:
    """These ascending rows, which must be whole families, for estimates only."""
    # The first so many rows need no copy.
    chosen = slice(len(rows)) if rows[-1] == len(rows) - 1 else rows
    arrays = {name: array[chosen] for name, array in vars(contents.draws).items() if array is not None}
    return replace(contents, draws=Draws(**arrays), source=None)


def resampled(contents: Contents, estimator: Estimator, rows: np.ndarray) -> Contents:
    """Equally weighted copies of these rows. Copies of one family stay in it."""
    old, n = contents.draws, len(rows)
    families = rows if old.families is None else old.families[rows]
    draws = Draws(old.positions[rows], old.energies[rows], np.full(n, estimator.log_z), np.ones(n, np.int8), families)
    return replace(contents, draws=draws, parent=Parent.of(estimator, rows), source=None)


def merged(parts: list[Contents]) -> Contents:
    """Pool independent draws of one target."""
    if len({(part.origin, part.temperature) for part in parts}) > 1:
        raise FalconError(
            "These ensembles differ in System, global parameters, temperature or held configuration, so their "
            "weights do not compare. Merge only ensembles of one target."
        )
    if any(part.parent for part in parts):
        raise FalconError("A resampled ensemble holds copies and cannot be merged. Merge first, then resample.")
    streams = frozenset().union(*(part.streams for part in parts))
    if len(streams) < sum(len(part.streams) for part in parts) or len(set(parts)) < len(parts):
        raise FalconError(
            "These ensembles share draws, which would count twice and shrink the error bars falsely. "
            "Merge the results of separate sample() calls on one sampler, or of samplers with different seeds."
        )
    arguments.check_fits_in_memory(sum(len(part.draws) for part in parts), parts[0].draws.positions.shape[1])
    return replace(
        parts[0],
        draws=concatenate([part.draws for part in parts]),
        streams=streams,
        model=ModelDiagnostics.worst([part.model for part in parts]),
        source=_shared_source(parts),
    )


def _shared_source(parts: list[Contents]) -> Source | None:
    sources = [part.source for part in parts if part.source]
    if len(sources) < len(parts) or len({source.origin for source in sources}) > 1:
        return None
    return replace(
        sources[0],
        log_weights=np.concatenate([source.log_weights for source in sources]),
        signs=np.concatenate([source.signs for source in sources]),
    )
