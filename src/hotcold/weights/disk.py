"""Reads a packed file around the page cache, on threads of its own."""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hotcold.errors import InputError, ModelError, StorageError, WeightsLost
from hotcold.formats.tensor_writer import PAGE
from hotcold.system.files import UncachedFile
from hotcold.system.mapping import lazy_bytes
from hotcold.system.paths import long_path
from hotcold.system.process import around_fork

THREADS = 8  # reads in flight: an SSD reaches its rate only with several
PIECE = 4 << 20  # bytes in one read of a long run
_PROBE_PIECES = 32

Result = TypeVar("Result")


def pages(size: int) -> np.ndarray:
    """Bytes that start on a page, as direct reads need. They take memory once they are written."""
    try:
        return lazy_bytes(size + -size % PAGE or PAGE, huge_pages=True)
    except OSError as error:
        raise InputError(
            f"there is no memory for {size / 2**30:.2f} GiB of weights ({error.strerror}): "
            "lower the RAM budget"
        ) from error


class Disk:
    """One open file. Any thread may read it. It is closed when the last reference goes."""

    _all: "weakref.WeakSet[Disk]" = weakref.WeakSet()

    def __init__(self, path: Path) -> None:
        self.path, self.bytes_read = path, 0  # without those that were read in the background
        try:
            self._file = UncachedFile(path)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}") from error
        self._stamp = self._file.stamp()
        self.size, self.direct = self._stamp.size, self._file.direct
        self._counting = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS, "disk")
        self._submitted: set[Future[Any]] = set()  # and not yet done
        self._this_thread = threading.local()
        self._all.add(self)

    def read(self, offset: int, into: np.ndarray) -> None:
        """Fills `into`, or as much of it as lies before the file's end. Both are whole pages."""
        self.read_each([(offset, into)])

    def read_each(self, reads: Iterable[tuple[int, np.ndarray]]) -> None:
        """`read`, one after another. That the file is unchanged is checked only after the last."""
        wanted = done = 0
        try:
            for offset, into in reads:
                wanted += (size := min(len(into), self.size - offset))
                done += self._file.read(offset, into, size)
            now = self._file.stamp()
        except OSError as error:
            raise WeightsLost(f"{self.path} cannot be read: {error.strerror}") from error
        if (now.size, now.written) != (self.size, self._stamp.written) or done < wanted:
            raise WeightsLost(f"{self.path} was changed while it was in use: load it again")
        if not hasattr(self._this_thread, "gives_way"):
            with self._counting:
                self.bytes_read += done

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Runs `work`, which calls `read`, on an I/O thread."""
        future = self._threads.submit(work)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def give_way(self, seconds: float) -> bool:
        """For a thread that reads in the background, before each read. Whether all submitted work
        is done, for which it waits so long at most."""
        self._this_thread.gives_way = True
        if submitted := self._submitted.copy():
            self._submitted.difference_update(wait(submitted, seconds).done)
        return not self._submitted

    def start(self, offset: int, into: np.ndarray) -> list[Future[None]]:
        """`read`, in pieces, on the I/O threads."""
        return [
            self.submit(partial(self.read, offset + first, into[first : first + PIECE]))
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
            return Disk(long_path(file.name)).rate(size)
    except OSError as error:
        raise StorageError(f"cannot measure the disk in {folder}: {error.strerror}") from error


around_fork(before=Disk.finish_all_reads)
