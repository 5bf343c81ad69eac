"""The threads and memory that the user, the machine, and a container or a batch system allow."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil


def allowed_threads() -> int:
    """The least of torch's count, which follows OMP_NUM_THREADS, of OPENMM_CPU_THREADS and of `available_cores`."""
    import torch  # The folder command counts cores without it.

    for_openmm = os.environ.get("OPENMM_CPU_THREADS", "").strip()
    limits = [int(for_openmm)] if for_openmm.isdecimal() and int(for_openmm) else []
    return min(torch.get_num_threads(), available_cores(), *limits)


def available_cores() -> int:
    """The cores that this process may run on, or fewer if a container or a batch system rations their time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def free_memory() -> int:
    """In bytes. Of a control group's limit, only this process's own use counts as taken: the rest may be caches."""
    return max(0, int(min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)))


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest quota in cores, or infinity."""
    limits = _limits(root, "cpu", "cpu.max", ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min((quota / period for quota, period in limits), default=math.inf)


@cache
def memory_limit(root: Path = Path("/")) -> float:
    """The tightest limit in bytes, or infinity."""
    return min(
        (size for (size,) in _limits(root, "memory", "memory.max", ("memory.limit_in_bytes",))), default=math.inf
    )


def _limits(root: Path, controller: str, version_2: str, version_1: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in these files of this process's Linux control group, and of those above it."""
    groups, mount = [Path()], root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups += [own, *own.parents]
    for group in groups:
        for files in ([mount / group / version_2], [mount / controller / group / name for name in version_1]):
            with contextlib.suppress(OSError):
                words = " ".join(file.read_text() for file in files).split()
                if words[0].isdecimal():  # "max" and "-1" mean none
                    yield [int(word) for word in words]
