"""What a file holds of the page cache, and what a process has read from disk. Linux only."""

import ctypes
import mmap
import os
import re
from pathlib import Path

import numpy as np


def evict(path: Path) -> None:
    """Drops the file's pages, except those that a process has mapped."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(path: Path) -> int:
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    start, flags = (ctypes.c_void_p(array.ctypes.data) for array in (mapped, pages))
    if ctypes.CDLL(None, use_errno=True).mincore(start, ctypes.c_size_t(len(mapped)), flags):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE


def own_disk_bytes() -> int:
    return _figure("io", "read_bytes")


def own_peak_bytes() -> int:
    return 1024 * _figure("status", "VmHWM")


def _figure(file: str, name: str) -> int:
    return int(re.search(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.M)[1])
