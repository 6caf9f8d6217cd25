"""What this process may use, which in a container is less than the machine has."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CPU_QUOTAS = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed or 1]
    for files in _CPU_QUOTAS:
        with suppress(OSError, ValueError):  # "max" is no limit, and nor is -1
            quota, period = map(int, " ".join(Path(file).read_text() for file in files).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)


def memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
