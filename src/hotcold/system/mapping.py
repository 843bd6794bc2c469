"""Mapped files, and memory that is taken only when it is written."""

import mmap
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

MappedFile = mmap.mmap


def map_read_only(file: BinaryIO) -> MappedFile:
    """All of it. The mapping outlives the open file."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def prefer_huge_pages(mapping: MappedFile) -> None:
    _advise(mapping, "MADV_HUGEPAGE")


def stop_reading_ahead(mapping: MappedFile) -> None:
    _advise(mapping, "MADV_RANDOM")


def drop_pages(mapping: MappedFile) -> None:
    """They no longer count as this process's, and are mapped again when they are read."""
    _advise(mapping, "MADV_DONTNEED")


def lazy_bytes(size: int, *, huge_pages: bool) -> np.ndarray:
    """Zeros that start on a page, and take memory from when they are written until they are freed.

    Raises OSError if there are not so many addresses.
    """
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    _advise(memory, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE")
    return np.frombuffer(memory, np.uint8)


def give_back(array: np.ndarray, start: int, end: int) -> None:
    """Frees the whole pages between these byte offsets. `array` views all of `lazy_bytes`."""
    memory: Any = array
    while not isinstance(memory, mmap.mmap):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        memory.madvise(mmap.MADV_DONTNEED, start, end - start)


def _advise(mapping: mmap.mmap, name: str) -> None:
    if advice := getattr(mmap, name, None):
        with suppress(OSError):  # only a hint, and not every kernel takes it
            mapping.madvise(advice)
