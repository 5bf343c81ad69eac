"""Runs batches on the workers of a Dask cluster, one to a thread, as `workers` does on this machine."""

import ctypes
import io
import os
import platform
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from openmmfalcon.errors import FalconError
from openmmfalcon.inference.workers import Workers
from openmmfalcon.optional import import_optional
from openmmfalcon.progress import notify

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Result = TypeVar("Result")

_FETCHED_AT_ONCE = 8
# mallopt's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, at the values to which glibc raises them when left to itself.
_MALLOC_OPTIONS = {-1: 64 << 20, -3: 32 << 20}
_unpacking = threading.Lock()


def check_executor(executor: Any) -> None:
    """Refuse anything but None or an open, blocking Dask client."""
    if executor is None:
        return
    if not isinstance(executor, import_optional("distributed", "cluster", "An executor").Client):
        raise FalconError(
            f"executor must be a dask.distributed.Client, not {type(executor).__name__}. Make one with "
            "Client(cluster), or leave it out to use this machine's cores."
        )
    if executor.asynchronous or executor.status != "running":
        raise FalconError("The Dask client is closed or asynchronous. Pass an open one with asynchronous=False.")


def spread(
    client: "Client", job: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[tuple[int, Result], None, None]:
    """Each item's index and `job(item)`, as they finish. A worker receives and unpacks `job` once.

    Close the iterator to cancel what is left.
    """
    import dask
    import distributed

    # Unlike scattered data, a task is kept by the scheduler, and so outlives the workers. It is large on purpose.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "4 GiB"}):
        packed = client.submit(bytes, _pack(job), pure=False)
    indices = {
        future: index
        for index, future in enumerate(client.map(_run, items, packed=packed, key="openmmfalcon-batch", pure=False))
    }
    finished = distributed.as_completed(indices, loop=client.loop)
    try:
        if not client.nthreads():
            notify("The Dask cluster has no workers yet. Waiting for one.")
        for ready in finished.batches():
            for start in range(0, len(ready), _FETCHED_AT_ONCE):
                futures = ready[start : start + _FETCHED_AT_ONCE]
                for future, result in zip(futures, client.gather(futures), strict=True):
                    index = indices.pop(future)
                    future.release()
                    yield index, result
    except distributed.KilledWorker as error:
        raise FalconError(
            "Several Dask workers died in turn on one batch. Look in their logs, and give each at least 2 GB of memory."
        ) from error
    except CancelledError as error:
        raise FalconError(f"The Dask scheduler was lost, or the batches were cancelled: {error}") from error
    except ImportError as error:
        raise FalconError(f"A Dask worker lacks a package ({error}). Install the same ones as here.") from error
    finally:
        finished.clear()
        for future in [*indices, packed]:
            future.release()


def _pack(job: Callable[[Item], Result]) -> bytes:
    # Plain pickle would store a whole buffer again for each tensor that is a view of it.
    file = io.BytesIO()
    try:
        torch.save(job, file)
    except Exception as error:
        raise FalconError(f"The System cannot be sent to Dask workers ({error}). Sample with no executor.") from error
    return file.getvalue()


@lru_cache(maxsize=2)
def _unpack(packed: bytes) -> Callable[[Any], Any]:
    _keep_freed_memory()
    try:
        return torch.load(io.BytesIO(packed), weights_only=False)
    except Exception as error:
        raise FalconError(
            f"A Dask worker cannot rebuild the model and the System ({error}). Workers need the same packages, plugins "
            "and kind of device as this process, and a PythonForce's function must be in a module that they can import."
        ) from error


def _keep_freed_memory() -> None:
    """Dask has glibc hand back each freed block at once, and faulting the pages in again costs more than the batch."""
    if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _run(item: Any, packed: bytes) -> Any:
    with _unpacking:
        job = _unpack(packed)
    # The same thread settings as without a cluster, and so the same rounding.
    with Workers(1) as workers:
        return workers.map(job, [item])[0]
