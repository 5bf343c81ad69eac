"""How many threads the user and the machine allow."""

import contextlib
import math
import os
from functools import cache
from pathlib import Path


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


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest quota, in cores, on this process's Linux control group and those above it. Infinite if none."""
    groups = [Path()]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups += [own, *own.parents]
    mount, quotas = root / "sys/fs/cgroup", [math.inf]
    for group in groups:
        version_2 = [mount / group / "cpu.max"]
        version_1 = [mount / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for files in (version_2, version_1):
            with contextlib.suppress(OSError):
                quota, period = " ".join(file.read_text() for file in files).split()
                if quota.isdecimal():  # "max" and "-1" mean none
                    quotas.append(int(quota) / int(period))
    return min(quotas)
