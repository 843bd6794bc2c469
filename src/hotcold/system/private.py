"""Files and folders that only their owner can open, from the moment that they exist.

Windows has no modes. There Python, from 3.12.4 on, gives a folder of mode 0700 to its owner and
the administrators alone, and every file has the rights of its folder.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from hotcold.system.files import OpenFile

_FILE, _FOLDER = 0o600, 0o700
_POLL = 0.002  # seconds between attempts at a lock


def make_folder(path: Path) -> None:
    """Unless it exists. Its parent must."""
    with suppress(FileExistsError):
        path.mkdir(_FOLDER)
        path.chmod(_FOLDER)  # a umask may have taken the owner's own rights


def write_text(path: Path, text: str) -> None:
    # Not emptied first, since ext4 would then write it out at once.
    with open(path, "wb", opener=_open_or_create) as file:
        file.write(text.encode())
        file.truncate()


@contextmanager
def locking(path: Path, seconds: float) -> Iterator[None]:
    """Against other processes and threads. Raises TimeoutError after so long a wait."""
    with FileLock(path, mode=_FILE).acquire(seconds, _POLL):
        yield


class UncachedWriter:
    """A new file, whose writes leave nothing in the page cache. Every method may raise OSError."""

    def __init__(self, path: Path) -> None:
        self._file = OpenFile(path, uncached=True, new=True)

    def write(self, data: np.ndarray) -> None:
        """`data` is the bytes of whole pages."""
        self._file.append(data)

    def close(self) -> None:
        self._file.close()


def _open_or_create(path: str, flags: int) -> int:
    descriptor = os.open(path, flags & ~os.O_TRUNC, _FILE)
    with suppress(OSError):  # some file systems have no modes
        os.chmod(path, _FILE)  # noqa: PTH101
    return descriptor
