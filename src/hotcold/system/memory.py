"""How much memory this process has and can have, and how it keeps its heap small."""

import os
import sys
from functools import cache
from pathlib import Path

import psutil

from hotcold.system.child_script import own_process
from hotcold.system.libraries import glibc_function
from hotcold.system.linux import cgroups, figures, read

if sys.platform == "win32":
    from hotcold.system import machine_windows

_M_ARENA_MAX = -8  # in glibc's malloc.h


def physical_memory_bytes() -> int:
    return _total_and_available()[0]


def memory_bytes(root: Path = Path("/")) -> int:
    """The least of physical memory and the cgroup's limit; `root` holds sys and proc."""
    names = ("memory.max", "memory.limit_in_bytes")  # in v2 and in v1
    limits = [read(group / name) for group in cgroups(root, "memory") for name in names]
    return min([physical_memory_bytes(), *(int(limit) for limit in limits if limit.isdecimal())])


def free_memory_bytes(root: Path = Path("/")) -> int:
    """What this process could still take without swapping: the least that the machine and its
    cgroups have left. The page cache counts as free, since the system gives it up."""
    found = [_total_and_available()[1], *map(_cgroup_free, cgroups(root, "memory"))]
    # Windows refuses what RAM and page files could not back, however much RAM is unused.
    if sys.platform == "win32" and not any(map(_grows, machine_windows.page_files())):
        found.append(machine_windows.committable_bytes())
    return min(free for free in found if free is not None)


def own_memory_bytes() -> int:
    """This process's resident memory. On every system it includes the pages of mapped files."""
    return _process(os.getpid()).memory_info().rss


@cache
def _process(pid: int) -> psutil.Process:
    """Finding it takes longer than reading its memory. The id only tells a forked child apart."""
    return own_process()


def release_freed_memory() -> None:
    """Gives the system the holes in the heap, which glibc would keep."""
    if malloc_trim := glibc_function("malloc_trim"):
        malloc_trim(0)


def share_one_heap() -> None:
    """Among the threads that start from now on. glibc would keep freed memory for each."""
    if mallopt := glibc_function("mallopt"):
        mallopt(_M_ARENA_MAX, 1)


def _total_and_available() -> tuple[int, int]:
    try:
        memory = psutil.virtual_memory()
    except FileNotFoundError:  # systemd's ProcSubset=pid hides /proc/meminfo from a service
        if sys.platform == "win32":
            raise
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total, total * 3 // 4
    return memory.total, memory.available


def _grows(page_file: str) -> bool:
    """Whether Windows enlarges it as needed, as by default. Its setting then has no sizes, or 0."""
    path, *sizes = page_file.split() or [""]
    return bool(path) and set(sizes) <= {"0"}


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
