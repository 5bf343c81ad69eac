"""The wall-clock time and peak memory of a call or of a fresh process, on Linux with glibc."""

import ctypes
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# A quicker call is repeated, so that its time is not that of one cold run.
_SHORTEST, _REPEATS = 0.02, 5


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        duration = f"{self.seconds:.3g} s" if self.seconds >= 0.9995 else f"{1000 * self.seconds:.3g} ms"
        return duration if self.megabytes < 1 else f"{duration}, {self.megabytes:,.0f} MB"


def of_call(call: Callable[[], Any]) -> tuple[Cost, Any]:
    """The cost of a call, and its result. The memory is the peak above what the process held before."""
    # Without this, memory that was freed but not given back would hide what the call needs.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_megabytes()
    seconds, result = _timed(call)
    megabytes = _peak_megabytes() - before
    if seconds < _SHORTEST:
        seconds = statistics.median(_timed(call)[0] for _ in range(_REPEATS))
    return Cost(seconds, megabytes), result


def of_python(*arguments: Any, repeats: int = 1) -> Cost:
    """The median cost of a fresh Python process. The memory is the peak of the largest process in it."""
    # A process inherits its parent's peak, so this small script stands between the two.
    command = [sys.executable, __file__, sys.executable, *map(str, arguments)]
    runs = [subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split() for _ in range(repeats)]
    return Cost(*(statistics.median(map(float, column)) for column in zip(*runs, strict=True)))


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def _peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    elapsed, _ = _timed(lambda: subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True))
    print(elapsed, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
