"""How many threads this process can keep busy."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from hotcold.system.linux import cgroups, read

# Of the fastest CPU's. Where there are three kinds of core, this keeps the middle one.
_LEAST_CAPACITY = 0.6


def default_threads(root: Path = Path("/")) -> int:
    """The least of performance cores, CPU affinity and the cgroup quota; `root` holds sys and proc.

    A second thread on a core adds no memory bandwidth, every operator waits for its slowest thread,
    and one beyond the quota gets the whole process throttled.
    """
    quotas = (_quota(group) for group in cgroups(root, "cpu"))
    limits = [_physical_cores(root), len(_affinity()), *quotas]
    return max(1, min(limit for limit in limits if limit is not None))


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
    siblings = {read(path / "topology/thread_siblings_list") for path in folders.values()}
    return len(siblings - {""}) or None


def _efficiency_cpus(root: Path, folders: Mapping[int, Path]) -> set[int]:
    """Intel's hybrid processors list them. On Arm, each CPU has a relative capacity."""
    if listed := re.findall(r"(\d+)(?:-(\d+))?", read(root / "sys/devices/cpu_atom/cpus")):
        return {cpu for first, last in listed for cpu in range(int(first), int(last or first) + 1)}
    texts = {cpu: read(path / "cpu_capacity") for cpu, path in folders.items()}
    capacities = {cpu: int(text) for cpu, text in texts.items() if text.isdecimal()}
    least = _LEAST_CAPACITY * max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < least}


def _sysctl(name: str) -> int | None:
    try:
        command = ["/usr/sbin/sysctl", "-n", name]
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _quota(group: Path) -> int | None:
    """Whole cores that a cgroup may use. No limit is spelt "max" in v2 and -1 in v1."""
    v1 = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
    match read(group / "cpu.max").split() or v1:
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return int(quota) // int(period)
    return None
