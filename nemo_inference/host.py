"""The cores and memory that this process may use, inside a container or a cluster job too."""

import hashlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(allowed_cores())
    for folder in _cgroups(root, "cpu"):
        limit = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(limit) == 2:
            cores = min(cores, math.ceil(limit[0] / limit[1]))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def processor_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def machine_id() -> str:
    """An anonymous id that all of a machine's processes share, in any container, until the machine restarts."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(boot.read_bytes() if boot.exists() else platform.node().encode()).hexdigest()[:12]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their parents, whose limits all apply."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(folder: Path, *names: str) -> list[int]:
    """The limits in those of the files that exist. "max" and -1 mean that there is none."""
    words = [word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()]
    return [int(word) for word in words if word.isdigit()]
