"""What is known about a model's training. It is stored with the model."""

from dataclasses import dataclass

from openmmfalcon.inference.diagnostics import MAX_UNCOVERED


@dataclass
class TrainingRecord:
    """How far training has come, and how good the model was found to be. None means not measured.

    Attributes:
        rounds, seconds: Spent on this target so far, over all calls. A Cartesian model's round is one batch.
        annealed: How far the target has been cooled, from 0 to 1.
        finished: False while default training would still go on.
        steps: Jumps of the flow map for each draw.
        ess: The ESS fraction of a pilot draw.
        round_trip_error: The root mean square miss of the flow map and its reverse, in units of its noise.
        heavy_shares: The coverage check's result, as in `ModelDiagnostics`.
    """

    rounds: int = 0
    seconds: float = 0.0
    annealed: float = 0.0
    finished: bool = False
    steps: int = 1
    ess: float | None = None
    round_trip_error: float | None = None
    heavy_shares: list[float] | None = None

    @property
    def is_covered(self) -> bool:
        return self.heavy_shares is not None and self.heavy_shares[-1] <= MAX_UNCOVERED
