"""The connection to a Dask scheduler."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from openmmfalcon.errors import FalconError
from openmmfalcon.optional import import_optional

_PATIENCE = 10


@contextmanager
def connected(scheduler: str | None) -> Iterator[Any]:
    """A client of the scheduler at this address or in this scheduler file, or None if none is named."""
    if scheduler is None:
        yield None
        return
    distributed = import_optional("distributed", "cluster", "--scheduler")
    # It logs a traceback for a lost connection, which the command reports in a line.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    is_file = Path(scheduler).is_file()
    if not is_file and ":" not in scheduler:
        raise FalconError(f"{scheduler} is neither a scheduler file nor an address such as tcp://10.0.0.1:8786.")
    try:
        where = {"scheduler_file" if is_file else "address": scheduler}
        client = distributed.Client(**where, timeout=_PATIENCE, set_as_default=False)
    except (OSError, ValueError, LookupError) as error:
        raise FalconError(f"Cannot reach the Dask scheduler {scheduler}: {error}") from error
    with client:
        yield client
