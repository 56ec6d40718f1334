"""How many cores this process should use."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path


@functools.cache
def _quota(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float:
    """In cores: the least CPU quota of this process's control group and of those above it."""
    folders, quotas = [root, root / "cpu"], [math.inf]
    with suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(controllers, path.lstrip("/"))
            folders += [root / folder for folder in (group, *group.parents)]
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with suppress(OSError, ValueError):  # no limit is "max", or -1
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                quotas += [quota / period] * (quota > 0)
    return min(quotas)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # joblib and job schedulers set this. It may list a count for each level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, int(min(cores or 1, _quota(), (asked.isdecimal() and int(asked)) or math.inf)))
