"""What hotcold and pytest-xdist ask of psutil, for a Linux machine where nothing can be installed.

The check puts this folder on the path only if psutil is missing.
"""

import os
from pathlib import Path
from types import SimpleNamespace

from hotcold.system.linux import figures


def virtual_memory() -> SimpleNamespace:
    kib = figures(Path("/proc/meminfo"))
    return SimpleNamespace(total=1024 * kib["MemTotal"], available=1024 * kib["MemAvailable"])


def cpu_count(logical: bool = True) -> int:
    return len(os.sched_getaffinity(0))


class Process:
    def __init__(self, pid: int | None = None) -> None:
        self._status = Path(f"/proc/{pid or 'self'}/status")

    def memory_info(self) -> SimpleNamespace:
        return SimpleNamespace(rss=1024 * figures(self._status)["VmRSS"])
