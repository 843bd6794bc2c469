"""Mapped files, and memory that is taken only when it is written."""

import mmap
import sys
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

if sys.platform == "win32":
    from hotcold.system import mapping_windows as windows

MappedFile = mmap.mmap

# Windows promises memory or page file for all of `lazy_bytes` at once. What is never written still
# counts against that limit, which all programs share.
UNWRITTEN_IS_FREE = sys.platform != "win32"


def map_read_only(file: BinaryIO) -> MappedFile:
    """All of it. The mapping outlives the open file. Until it is closed or freed, Windows lets
    nobody shorten, rename, replace or delete that file."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def prefer_huge_pages(mapping: MappedFile) -> None:
    _advise(mapping, "MADV_HUGEPAGE")


def stop_reading_ahead(mapping: MappedFile) -> None:
    _advise(mapping, "MADV_RANDOM")


def prefetch(part: memoryview) -> None:
    """Before all of this part of a mapped file is read. Windows would fetch a few pages at a time,
    where the others read ahead by themselves."""
    if sys.platform == "win32":
        windows.prefetch(np.asarray(part))


def drop_pages(mapping: MappedFile) -> None:
    """They no longer count as this process's, and are mapped again when they are read."""
    if sys.platform == "win32":
        windows.leave_working_set(np.frombuffer(mapping, np.uint8))
    else:
        _advise(mapping, "MADV_DONTNEED")


def lazy_bytes(size: int, *, huge_pages: bool) -> np.ndarray:
    """Zeros that start on a page, and take memory from when they are written until they are freed.

    Raises OSError if there are not so many addresses. See also `UNWRITTEN_IS_FREE`.
    """
    if sys.platform == "win32":
        return windows.allocate(size)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    _advise(memory, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE")
    return np.frombuffer(memory, np.uint8)


def give_back(array: np.ndarray, start: int, end: int) -> None:
    """Frees the whole pages between these byte offsets. `array` views all of `lazy_bytes`.

    They may be written again. Until then, each holds either zeros or what it held.
    """
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start >= end:
        return
    if sys.platform == "win32":
        windows.discard(array.reshape(-1).view(np.uint8)[start:end])
    else:
        memory: Any = array
        while not isinstance(memory, mmap.mmap):
            memory = memory.obj if isinstance(memory, memoryview) else memory.base
        # On macOS, MADV_DONTNEED keeps the contents, and only has them swapped out sooner.
        advice = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED
        with suppress(OSError):  # the pages then stay, which does no other harm
            memory.madvise(advice, start, end - start)


def _advise(mapping: mmap.mmap, name: str) -> None:
    if sys.platform != "win32" and (advice := getattr(mmap, name, None)):
        with suppress(OSError):  # only a hint, and not every kernel takes it
            mapping.madvise(advice)
