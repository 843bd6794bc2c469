"""Files that are held open: whether one has changed, and reads around the page cache."""

import sys
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

if sys.platform == "win32":
    from hotcold.system.files_windows import OpenFile
else:
    from hotcold.system.files_posix import OpenFile

__all__ = ["HeldFile", "OpenFile", "Stamp", "UncachedFile"]

_LONGEST_READ = 1 << 30  # bytes: Linux cuts a call at 2 GiB, and the others refuse 2 or 4


class Stamp(NamedTuple):
    size: int
    written: int  # nanoseconds; `cp -p` and `touch` set it at will
    changed: int  # nanoseconds; a new name, owner or mode moves it too


class HeldFile:
    """It stays the same file if it is moved, deleted or replaced under its name, though Windows
    refuses the last. It is closed when the last reference goes. Any thread may read it. Every
    method may raise OSError."""

    _uncached = False

    def __init__(self, path: Path) -> None:
        self._file = OpenFile(path, uncached=self._uncached)
        weakref.finalize(self, self._file.close)

    def stamp(self) -> Stamp:
        return Stamp(*self._file.stamp())

    def read(self, offset: int, into: np.ndarray, wanted: int) -> int:
        """Reads until `wanted` bytes have come or the file ends, and returns how many came."""
        done = 0
        while done < wanted and (
            got := self._file.read(offset + done, into[done : done + _LONGEST_READ])
        ):
            done += got
            # A read from an end that lies within a sector would be refused for its alignment.
            if done < wanted and offset + done >= self.stamp().size:
                break
        return done


class UncachedFile(HeldFile):
    """Its reads leave nothing in the page cache. Their offsets and buffers are whole pages of
    4096 bytes, which is a multiple of any usual disk's sector."""

    _uncached = True

    @property
    def direct(self) -> bool:
        """False if the file system can only read through the page cache."""
        return self._file.direct
