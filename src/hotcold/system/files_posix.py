"""An open file on Linux and macOS."""

import errno
import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from hotcold.system.mapping import lazy_bytes

assert sys.platform != "win32"

_TRIAL_READ = 4096  # bytes: a multiple of any disk's sector
_PRIVATE = 0o600


class OpenFile:
    def __init__(self, path: Path, *, uncached: bool, new: bool = False) -> None:
        """A `new` one must not exist, may be written, and only its owner can open it."""
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL if new else os.O_RDONLY
        self._descriptor = os.open(path, flags, _PRIVATE)
        if new:
            with suppress(OSError):  # some file systems have no modes
                os.fchmod(self._descriptor, _PRIVATE)
        try:
            self.direct = uncached and _bypass_page_cache(self._descriptor)
        except OSError:
            self.close()
            raise
        self._drops_pages = uncached and not self.direct

    def stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self, offset: int, into: np.ndarray) -> int:
        done = os.preadv(self._descriptor, [into.data], offset)
        if sys.platform == "linux" and self._drops_pages:
            os.posix_fadvise(self._descriptor, offset, len(into), os.POSIX_FADV_DONTNEED)
        return done

    def append(self, data: np.ndarray) -> None:
        while len(data):
            data = data[os.write(self._descriptor, data.data) :]
        if sys.platform == "linux" and self._drops_pages:
            os.fsync(self._descriptor)  # only clean pages can be dropped
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        os.close(self._descriptor)


def _bypass_page_cache(descriptor: int) -> bool:
    """False if the file system refuses."""
    try:
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            # Some take the flag and refuse the read.
            os.preadv(descriptor, [lazy_bytes(_TRIAL_READ, huge_pages=False).data], 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        if sys.platform == "linux":
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
            # Reading ahead would cache pages beyond those read.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return False
    return True
