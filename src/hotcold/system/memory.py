"""How much memory this process has and can have, and how it keeps its heap small."""

import os
import resource
from contextlib import suppress
from pathlib import Path

from hotcold.system.libraries import c_function
from hotcold.system.linux import cgroups, figures, read

_M_ARENA_MAX = -8  # in glibc's malloc.h


def physical_memory_bytes() -> int | None:
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def memory_bytes(root: Path = Path("/")) -> int | None:
    """The least of physical memory and the cgroup's limit, where the system says."""
    names = ("memory.max", "memory.limit_in_bytes")  # in v2 and in v1
    limits = [read(group / name) for group in cgroups(root, "memory") for name in names]
    found = [int(limit) for limit in limits if limit.isdecimal()]
    if physical := physical_memory_bytes():
        found.append(physical)
    return min(found, default=None)


def free_memory_bytes(root: Path = Path("/")) -> int | None:
    """What this process could still take without swapping: the least that the machine and its
    cgroups have left. The page cache counts as free, since the system gives it up."""
    found = [_cgroup_free(group) for group in cgroups(root, "memory")]
    if (available := figures(root / "proc/meminfo").get("MemAvailable")) is not None:
        found.append(1024 * available)
    elif total := memory_bytes(root):  # macOS compresses other programs' memory to make room
        found.append(total * 3 // 4)
    return min((free for free in found if free is not None), default=None)


def own_memory_bytes(root: Path = Path("/")) -> int:
    """This process's resident memory."""
    if (resident := figures(root / "proc/self/status").get("VmRSS")) is not None:
        return 1024 * resident
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # on macOS: its peak, in bytes


def release_freed_memory() -> None:
    """Gives the system the holes in the heap, which glibc would keep."""
    if malloc_trim := c_function("malloc_trim"):
        malloc_trim(0)


def share_one_heap() -> None:
    """Among the threads that start from now on. glibc would keep freed memory for each."""
    if mallopt := c_function("mallopt"):
        mallopt(_M_ARENA_MAX, 1)


def _cgroup_free(group: Path) -> int | None:
    stat = figures(group / "memory.stat")
    for limit_file, used_file, prefix in (
        ("memory.max", "memory.current", ""),  # v2
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # v1
    ):
        limit, used = read(group / limit_file), read(group / used_file)
        if limit.isdecimal():
            cached = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
            return max(0, int(limit) - max(0, int(used if used.isdecimal() else 0) - cached))
    return None
