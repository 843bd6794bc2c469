"""How many threads this process can keep busy, and how much memory it has and can have."""

import ctypes
import os
import re
import resource
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

# Of the fastest CPU's. Where there are three kinds of core, this keeps the middle one.
_LEAST_CAPACITY = 0.6
_M_ARENA_MAX = -8  # in glibc's malloc.h
_C_LIBRARY = ctypes.CDLL(None)


def default_threads(root: Path = Path("/")) -> int:
    """The least of performance cores, CPU affinity and the cgroup quota; `root` holds sys and proc.

    A second thread on a core adds no memory bandwidth, every operator waits for its slowest thread,
    and one beyond the quota gets the whole process throttled.
    """
    quotas = (_quota(group) for group in _groups(root, "cpu"))
    limits = [_physical_cores(root), len(_affinity()), *quotas]
    return max(1, min(limit for limit in limits if limit is not None))


def memory_bytes(root: Path = Path("/")) -> int | None:
    """The least of physical memory and the cgroup's limit, where the system says."""
    names = ("memory.max", "memory.limit_in_bytes")  # in v2 and in v1
    limits = [_read(group / name) for group in _groups(root, "memory") for name in names]
    found = [int(limit) for limit in limits if limit.isdecimal()]
    with suppress(ValueError, OSError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(found, default=None)


def free_memory_bytes(root: Path = Path("/")) -> int | None:
    """What this process could still take without swapping: the least that the machine and its
    cgroups have left. The page cache counts as free, since the system gives it up."""
    found = [_cgroup_free(group) for group in _groups(root, "memory")]
    if (available := _figures(root / "proc/meminfo").get("MemAvailable")) is not None:
        found.append(1024 * available)
    elif total := memory_bytes(root):  # macOS compresses other programs' memory to make room
        found.append(total * 3 // 4)
    return min((free for free in found if free is not None), default=None)


def own_memory_bytes(root: Path = Path("/")) -> int:
    """This process's resident memory."""
    if (resident := _figures(root / "proc/self/status").get("VmRSS")) is not None:
        return 1024 * resident
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # on macOS: its peak, in bytes


def release_freed_memory() -> None:
    """Gives the system the holes in the heap, which glibc would keep."""
    if hasattr(_C_LIBRARY, "malloc_trim"):
        _C_LIBRARY.malloc_trim(0)


def share_one_heap() -> None:
    """Among the threads that start from now on. glibc would keep freed memory for each."""
    if hasattr(_C_LIBRARY, "mallopt"):
        _C_LIBRARY.mallopt(_M_ARENA_MAX, 1)


def _cgroup_free(group: Path) -> int | None:
    stat = _figures(group / "memory.stat")
    for limit_file, used_file, prefix in (
        ("memory.max", "memory.current", ""),  # v2
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # v1
    ):
        limit, used = _read(group / limit_file), _read(group / used_file)
        if limit.isdecimal():
            cached = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
            return max(0, int(limit) - max(0, int(used if used.isdecimal() else 0) - cached))
    return None


def _figures(path: Path) -> dict[str, int]:
    """Of a file whose lines each have a name and a number."""
    return {name: int(n) for name, n in re.findall(r"^(\w+):?\s+(\d+)", _read(path), re.MULTILINE)}


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _physical_cores(root: Path) -> int | None:
    system = sys.platform
    if system == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    if system == "win32":
        return (os.cpu_count() or 1) // 2  # most PCs run two threads a core
    paths = root.glob("sys/devices/system/cpu/cpu[0-9]*")
    folders = {int(path.name.removeprefix("cpu")): path for path in paths}
    if slow := _efficiency_cpus(root, folders):
        # A process that may use only efficiency cores gets all of those.
        fast = _affinity() - slow
        folders = {cpu: path for cpu, path in folders.items() if cpu in fast} or folders
    siblings = {_read(path / "topology/thread_siblings_list") for path in folders.values()}
    return len(siblings - {""}) or None


def _efficiency_cpus(root: Path, folders: Mapping[int, Path]) -> set[int]:
    """Intel's hybrid processors list them. On Arm, each CPU has a relative capacity."""
    if listed := re.findall(r"(\d+)(?:-(\d+))?", _read(root / "sys/devices/cpu_atom/cpus")):
        return {cpu for first, last in listed for cpu in range(int(first), int(last or first) + 1)}
    texts = {cpu: _read(path / "cpu_capacity") for cpu, path in folders.items()}
    capacities = {cpu: int(text) for cpu, text in texts.items() if text.isdecimal()}
    least = _LEAST_CAPACITY * max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < least}


def _sysctl(name: str) -> int | None:
    try:
        command = ["/usr/sbin/sysctl", "-n", name]
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, whose limits all apply.

    In v1, each controller has a tree of its own.
    """
    groups = {}  # by file system type
    for line in _read(root / "proc/self/cgroup").splitlines():
        match line.split(":", 2):
            case [_, "", group]:
                groups["cgroup2"] = PurePosixPath(group)
            case [_, controllers, group] if controller in controllers.split(","):
                groups["cgroup"] = PurePosixPath(group)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, top, mount, *_, "-", kind, _, options] if kind in groups:
                if kind == "cgroup" and controller not in options.split(","):
                    continue
                # A container mounts only a subtree, whose top is then its own group.
                inside = groups[kind].is_relative_to(top)
                below = groups[kind].relative_to(top) if inside else PurePosixPath()
                yield from (root / mount.lstrip("/") / part for part in (below, *below.parents))


def _quota(group: Path) -> int | None:
    """Whole cores that a cgroup may use. No limit is spelt "max" in v2 and -1 in v1."""
    v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
    match _read(group / "cpu.max").split() or v1:
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return int(quota) // int(period)
    return None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
