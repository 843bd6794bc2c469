"""Files that are held open: whether one has changed, and reads around the page cache."""

import errno
import fcntl
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hotcold.system.mapping import lazy_bytes

_TRIAL_READ = 4096  # bytes: a multiple of any disk's sector


class Stamp(NamedTuple):
    size: int
    written: int  # nanoseconds; `cp -p` and `touch` set it at will
    changed: int  # nanoseconds; a new name, owner or mode moves it too


class HeldFile:
    """It stays the same file if it is moved, deleted or replaced under its name, and is closed
    when the last reference goes. Any thread may read it. Every method may raise OSError."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def stamp(self) -> Stamp:
        status = os.fstat(self._descriptor)
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def read(self, offset: int, into: np.ndarray, wanted: int) -> int:
        """Reads until `wanted` bytes have come or the file ends, and returns how many came."""
        done = 0
        while done < wanted and (
            got := os.preadv(self._descriptor, [into[done:].data], offset + done)
        ):
            done += got
        return done


class UncachedFile(HeldFile):
    """Its reads leave nothing in the page cache."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.direct = bypass_page_cache(self._descriptor)

    def read(self, offset: int, into: np.ndarray, wanted: int) -> int:
        """`offset` and `into` are whole pages."""
        done = super().read(offset, into, wanted)
        if not self.direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, offset, len(into), os.POSIX_FADV_DONTNEED)
        return done


def bypass_page_cache(descriptor: int) -> bool:
    """False if the file system refuses. The caller must then drop what it has cached."""
    try:
        if no_cache := getattr(fcntl, "F_NOCACHE", None):  # macOS
            fcntl.fcntl(descriptor, no_cache, 1)
            return True
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        # Some take the flag and refuse the read.
        os.preadv(descriptor, [lazy_bytes(_TRIAL_READ, huge_pages=False).data], 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        if hasattr(os, "posix_fadvise"):  # reading ahead would cache pages beyond those read
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return False
    return True
