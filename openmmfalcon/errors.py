"""The package's exceptions."""


class FalconError(Exception):
    """A refusal. Its message names the cause and the way out."""


class UnreliableEstimateError(FalconError):
    """The samples cannot support the estimate that was asked for."""


class HeavyTailError(UnreliableEstimateError):
    """The cause is a heavy tail of the weights, which more draws cure only slowly."""
