"""Reads a packed file around the page cache, on threads of its own."""

import errno
import fcntl
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from hotcold.errors import InputError, ModelError, StorageError, WeightsLost
from hotcold.formats.tensor_writer import PAGE

THREADS = 8  # reads in flight: an SSD reaches its rate only with several
PIECE = 4 << 20  # bytes in one read of a long run
_PROBE_PIECES = 32

Result = TypeVar("Result")


def pages(size: int) -> np.ndarray:
    """Bytes that start on a page, as direct reads need. They take memory once they are written."""
    try:
        memory = mmap.mmap(-1, size + -size % PAGE or PAGE, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise InputError(
            f"there is no memory for {size / 2**30:.2f} GiB of weights: lower the RAM budget"
        ) from error
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        with suppress(OSError):  # only a hint
            memory.madvise(advice)
    return np.frombuffer(memory, np.uint8)


class Disk:
    """One open file. Any thread may read it. It is closed when the last reference goes."""

    _all: "weakref.WeakSet[Disk]" = weakref.WeakSet()

    def __init__(self, path: Path) -> None:
        self.path, self.bytes_read = path, 0
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        self.direct = self._bypass_page_cache()
        self._counting = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS, "disk")
        self._all.add(self)

    def read(self, offset: int, into: np.ndarray) -> None:
        """Fills `into`, or as much of it as lies before the file's end. Both are whole pages."""
        wanted, done = min(len(into), self.size - offset), 0
        try:
            while done < wanted and (
                got := os.preadv(self._descriptor, [into[done:].data], offset + done)
            ):
                done += got
            if not self.direct and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._descriptor, offset, len(into), os.POSIX_FADV_DONTNEED)
            changed = self._current_stamp() != self._stamp
        except OSError as error:
            raise WeightsLost(f"{self.path} cannot be read: {error.strerror}") from error
        if changed or done < wanted:
            raise WeightsLost(f"{self.path} was changed while it was in use: load it again")
        with self._counting:
            self.bytes_read += done

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Runs `work`, which calls `read`, on an I/O thread."""
        return self._threads.submit(work)

    def start(self, offset: int, into: np.ndarray) -> list[Future[None]]:
        """`read`, in pieces, on the I/O threads."""
        return [
            self._threads.submit(self.read, offset + first, into[first : first + PIECE])
            for first in range(0, len(into), PIECE)
        ]

    def rate(self, size: int = PIECE, at_once: int = THREADS, seconds: float = 0.5) -> float:
        """Bytes a second, measured by reads of `size` from random places."""
        size = min(size + -size % PAGE, self.size // PAGE * PAGE)
        places, before = (self.size - size) // PAGE + 1, self.bytes_read
        start = time.perf_counter()

        def keep_reading() -> None:
            buffer, random = pages(size), np.random.default_rng()
            while time.perf_counter() < start + seconds:
                self.read(int(random.integers(places)) * PAGE, buffer)

        for reader in [self.submit(keep_reading) for _ in range(at_once)]:
            reader.result()
        return (self.bytes_read - before) / (time.perf_counter() - start)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _bypass_page_cache(self) -> bool:
        """False if the file system refuses. `read` then drops what each plain read has cached."""
        descriptor = self._descriptor
        try:
            if no_cache := getattr(fcntl, "F_NOCACHE", None):  # macOS
                fcntl.fcntl(descriptor, no_cache, 1)
                return True
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            os.preadv(descriptor, [pages(PAGE).data], 0)  # some take the flag and refuse the read
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise ModelError(f"{self.path} cannot be read: {error.strerror}") from error
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
            if hasattr(os, "posix_fadvise"):  # reading ahead would cache pages beyond those read
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            return False
        return True

    @classmethod
    def finish_all_reads(cls) -> None:
        """A forked child has no I/O threads, so it would wait for ever for a read in flight."""
        for disk in list(cls._all):
            disk._threads.shutdown()
            disk._threads = ThreadPoolExecutor(THREADS, "disk")


def rate_in(folder: Path, size: int) -> float:
    """`Disk.rate` for a folder, measured on a temporary file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            random = np.random.default_rng(0)  # some disks compress
            for _ in range(_PROBE_PIECES):
                file.write(random.bytes(PIECE))
            file.flush()
            os.fsync(file.fileno())
            return Disk(Path(file.name)).rate(size)
    except OSError as error:
        raise StorageError(f"cannot measure the disk in {folder}: {error.strerror}") from error


os.register_at_fork(before=Disk.finish_all_reads)
