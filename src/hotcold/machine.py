"""How many threads this process can keep busy, and how much memory there is."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def default_threads(root: Path = Path("/")) -> int:
    """The least of physical cores, CPU affinity and the cgroup quota; `root` holds sys and proc.

    A second thread on a core adds no memory bandwidth, and one beyond the quota gets the whole
    process throttled.
    """
    quotas = (_quota(group) for group in _cpu_groups(root))
    limits = [_physical_cores(root), _affinity(), *quotas]
    return max(1, min(limit for limit in limits if limit is not None))


def memory_bytes(root: Path = Path("/")) -> int | None:
    """The least of physical memory and the cgroup's limit, where the system says."""
    limits = [_read(group / "memory.max") for group in _cpu_groups(root)]
    found = [int(limit) for limit in limits if limit.isdecimal()]
    with suppress(ValueError, OSError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(found, default=None)


def _affinity() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _physical_cores(root: Path) -> int | None:
    system = sys.platform
    if system == "darwin":
        # Performance cores where there are two kinds: every step waits for its slowest thread.
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    if system == "win32":
        return (os.cpu_count() or 1) // 2  # most PCs run two threads a core
    siblings = root.glob("sys/devices/system/cpu/cpu[0-9]*/topology/thread_siblings_list")
    return len({_read(path) for path in siblings} - {""}) or None


def _sysctl(name: str) -> int | None:
    try:
        command = ["/usr/sbin/sysctl", "-n", name]
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _cpu_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, whose quotas all apply."""
    groups = {}  # by file system type
    for line in _read(root / "proc/self/cgroup").splitlines():
        match line.split(":", 2):
            case [_, "", group]:
                groups["cgroup2"] = PurePosixPath(group)
            case [_, controllers, group] if "cpu" in controllers.split(","):
                groups["cgroup"] = PurePosixPath(group)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, top, mount, *_, "-", kind, _, options] if kind in groups:
                if kind == "cgroup" and "cpu" not in options.split(","):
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
