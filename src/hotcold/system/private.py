"""Files and folders that only their owner can open, from the moment that they exist."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from hotcold.system.files import bypass_page_cache

_FILE, _FOLDER = 0o600, 0o700
_POLL = 0.002  # seconds between attempts at a lock


def make_folder(path: Path) -> None:
    """Unless it exists. Its parent must."""
    with suppress(FileExistsError):
        path.mkdir(_FOLDER)
        path.chmod(_FOLDER)  # a umask may have taken the owner's own rights


def write_text(path: Path, text: str) -> None:
    # Not emptied first, since ext4 would then write it out at once.
    with os.fdopen(_open(path), "w") as file:
        file.write(text)
        file.truncate()


@contextmanager
def locking(path: Path, seconds: float) -> Iterator[None]:
    """Against other processes and threads. Raises TimeoutError after so long a wait."""
    with FileLock(path, mode=_FILE).acquire(seconds, _POLL):
        yield


class UncachedWriter:
    """A new file, whose writes leave nothing in the page cache. Every method may raise OSError."""

    def __init__(self, path: Path) -> None:
        self._descriptor = _open(path, os.O_EXCL)
        try:
            self._direct = bypass_page_cache(self._descriptor)
        except OSError:
            self.close()
            raise

    def write(self, data: np.ndarray) -> None:
        """`data` is the bytes of whole pages."""
        while len(data):
            data = data[os.write(self._descriptor, data.data) :]
        if not self._direct and hasattr(os, "posix_fadvise"):
            os.fsync(self._descriptor)  # only clean pages can be dropped
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        os.close(self._descriptor)


def _open(path: Path, flags: int = 0) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | flags, _FILE)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(_FILE)
    return descriptor
