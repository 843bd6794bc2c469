"""Notices when the file behind a mapped model is written over, as `cp` does."""

import os
import weakref
from typing import NamedTuple

import numpy as np

from hotcold.backends import _native
from hotcold.errors import ModelError
from hotcold.formats.checksums import SIZE, verify
from hotcold.formats.tensorfile import TensorFile


class _Stamp(NamedTuple):
    size: int
    written: int  # nanoseconds; `cp -p` and `touch` set it at will
    changed: int  # nanoseconds; a new name, owner or mode moves it too


class FileWatch:
    """While it lives, reading a part of the mapping that the file has lost gives zeros, and not
    SIGBUS. A file that is deleted, moved or replaced under its name stays whole for its readers."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        try:
            self._descriptor = os.open(file.path, os.O_RDONLY)
        except OSError as error:
            raise ModelError(f"{file.path} cannot be read: {error.strerror}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._guard = _native.MappingGuard(np.frombuffer(file.mapping, np.uint8))
        self._stamp, self._checksum = self._read_stamp(), file.mapping[-SIZE:]

    def fault(self, recheck: bool = True) -> str | None:
        """What has happened to the file, if the weights may no longer be those that were loaded.
        It takes one system call, unless the file has been touched. It is then read again, or
        without `recheck` it counts as overwritten."""
        try:
            stamp = self._read_stamp()
        except OSError as error:
            return f"can no longer be read ({error.strerror})"
        if stamp != self._stamp:
            if not self._is_unchanged(stamp, recheck):
                return "was overwritten while in use"
            self._stamp = stamp
        return "was overwritten while in use, or cannot be read" if self._guard.faulted else None

    def _is_unchanged(self, stamp: _Stamp, recheck: bool) -> bool:
        if stamp.size != len(self._file.mapping) or self._file.mapping[-SIZE:] != self._checksum:
            return False
        if stamp.written != self._stamp.written:
            if not recheck:
                return False
            try:
                verify(self._file)
            except ModelError:
                return False
        return True

    def _read_stamp(self) -> _Stamp:
        status = os.fstat(self._descriptor)
        return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
