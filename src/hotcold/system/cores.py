"""How many threads this process can keep busy."""

import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hotcold.system.linux import cgroups, read

if sys.platform == "win32":
    from hotcold.system import machine_windows

# Of the fastest CPU's. Where there are three kinds of core, this keeps the middle one.
_LEAST_CAPACITY = 0.6
# Of Windows' record of a core: its own size, Flags, EfficiencyClass, and its CPUs' Mask and Group.
_CORE_RECORD = struct.Struct("<4xIBB22xQH")
_LTP_PC_SMT = 1  # the flag of a core with several CPUs


class _Core(NamedTuple):
    flags: int
    kind: int  # higher is faster
    cpus: int  # a mask, within the group
    group: int


def default_threads(root: Path = Path("/")) -> int:
    """The least of performance cores, CPU affinity and the cgroup quota; `root` holds sys and proc.

    A second thread on a core adds no memory bandwidth, every operator waits for its slowest thread,
    and one beyond the quota gets the whole process throttled.
    """
    if sys.platform == "win32":
        return _windows_cores(machine_windows.core_records(), *machine_windows.affinity())
    quotas = (_quota(group) for group in cgroups(root, "cpu"))
    limits = [_physical_cores(root), len(_affinity()), *quotas]
    return max(1, min(limit for limit in limits if limit is not None))


def _windows_cores(records: bytes, group: int, allowed: int) -> int:
    """Counts one group of up to 64 CPUs, since Windows 10 keeps a process's threads in one."""
    cores = list(_cores_in(records))
    fastest = max(core.kind for core in cores)
    usable = [core for core in cores if core.group == group and core.cpus & allowed]
    # AMD's compact cores rank lower too, but differ only in clock. Unlike Intel's, they have SMT.
    fast = [core for core in usable if core.kind == fastest or core.flags & _LTP_PC_SMT]
    return max(1, len(fast or usable))


def _cores_in(records: bytes) -> Iterator[_Core]:
    start = 0
    while start < len(records):
        size, *fields = _CORE_RECORD.unpack_from(records, start)
        yield _Core(*fields)
        start += size


def _affinity() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _physical_cores(root: Path) -> int | None:
    system = sys.platform
    if system == "darwin":
        return _apple_cores()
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


def _apple_cores() -> int | None:
    """Its processors have up to three levels of cores, and the lowest need not be the slow kind."""
    printed = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
    facts = dict(re.findall(r"^hw\.(\S+): (.*)$", printed, re.MULTILINE))
    levels = [f"perflevel{number}" for number in range(int(facts.get("nperflevels", 0)))]
    fast = [level for level in levels if facts.get(f"{level}.name") != "Efficiency"]
    cores = sum(int(facts[f"{level}.physicalcpu"]) for level in fast)
    return cores or int(facts.get("physicalcpu", 0)) or None


def _quota(group: Path) -> int | None:
    """Whole cores that a cgroup may use. No limit is spelt "max" in v2 and -1 in v1."""
    v1 = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
    match read(group / "cpu.max").split() or v1:
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return int(quota) // int(period)
    return None
