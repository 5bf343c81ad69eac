"""How a run ends: its status, its exit code, and the signals that stop it."""

import errno
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from types import FrameType
from typing import Any

from openmmfalcon.errors import FalconError, UnreliableEstimateError

# A run's result as JSON values. It always has "status" and "message".
Report = dict[str, Any]


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    BAD_INPUT = "bad input"
    REFUSED = "refused"
    TIMED_OUT = "timed out"
    INCOMPLETE = "incomplete"
    STOPPED = "stopped"


EXIT_CODES = {
    Status.OK: 0,
    Status.FAILED: 1,
    Status.BAD_INPUT: 2,
    Status.REFUSED: 3,
    Status.TIMED_OUT: 4,
    Status.INCOMPLETE: 5,
    Status.STOPPED: 130,
}
DEBUG_VARIABLE = "OPENMMFALCON_TRACEBACK"
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


def ended(status: Status, message: str) -> Report:
    """A report with no results, and a message of one line."""
    return {"status": status, "message": " ".join(message.split())}


def guarded(work: Callable[[], Report], time_limit: float | None, kept: str) -> Report:
    """The report of `work`, or of why it ended early. `kept` tells what survives a stop.

    SIGTERM, which batch systems send, and the time limit stop it as Ctrl-C does, so that training is stored.
    """
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        # Only a person's second Ctrl-C cuts short the storing.
        if len(received) == 1 or received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    try:
        with _handling(stop):
            if time_limit:
                signal.setitimer(signal.ITIMER_REAL, time_limit)
            try:
                return work()
            finally:
                if time_limit:
                    signal.setitimer(signal.ITIMER_REAL, 0)
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get(DEBUG_VARIABLE):
            traceback.print_exc()
        # Libraries may turn the interruption into an error of their own.
        if received[:1] == [signal.SIGALRM]:
            return ended(Status.TIMED_OUT, f"The time limit of {time_limit:g} s has passed. {kept}")
        if received or isinstance(error, KeyboardInterrupt):
            return ended(Status.STOPPED, f"Stopped. {kept}")
        return _explained(error)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For a last, short step that must not be left half done. The run is over by then, so signals are dropped."""
    with _handling(signal.SIG_IGN):
        yield


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _STOPPING_SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _explained(error: BaseException) -> Report:
    if isinstance(error, UnreliableEstimateError):
        return ended(Status.REFUSED, str(error))
    if isinstance(error, FalconError):
        is_full = isinstance(error.__cause__, OSError) and error.__cause__.errno in _WRITE_ERRORS
        return ended(Status.FAILED if is_full else Status.BAD_INPUT, str(error))
    if isinstance(error, OSError):
        return ended(Status.FAILED, f"{error.filename}: {error.strerror}." if error.filename else str(error))
    return ended(Status.FAILED, f"Unexpected {type(error).__name__}: {error} (set {DEBUG_VARIABLE}=1 to see where).")
