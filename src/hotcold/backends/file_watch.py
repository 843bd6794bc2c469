"""Notices when the file behind a mapped model is written over, as `cp` does."""

import numpy as np

from hotcold.backends import _native
from hotcold.errors import ModelError
from hotcold.formats.checksums import SIZE, verify
from hotcold.formats.tensorfile import TensorFile
from hotcold.system.files import HeldFile, Stamp


class FileWatch:
    """While it lives, reading a part of the mapping that the file has lost gives zeros, and no
    crash. A file that is deleted, moved or replaced under its name stays whole for its readers."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        try:
            self._held = HeldFile(file.path)
        except OSError as error:
            raise ModelError(f"{file.path} cannot be read: {error.strerror}") from error
        self._guard = _native.MappingGuard(np.frombuffer(file.mapping, np.uint8))
        self._stamp, self._checksum = self._held.stamp(), file.mapping[-SIZE:]

    def fault(self, recheck: bool = True) -> str | None:
        """What has happened to the file, if the weights may no longer be those that were loaded.
        It takes one system call, unless the file has been touched. It is then read again, or
        without `recheck` it counts as overwritten."""
        try:
            stamp = self._held.stamp()
        except OSError as error:
            return f"can no longer be read ({error.strerror})"
        if stamp != self._stamp:
            if not self._is_unchanged(stamp, recheck):
                return "was overwritten while in use"
            self._stamp = stamp
        return "was overwritten while in use, or cannot be read" if self._guard.faulted else None

    def _is_unchanged(self, stamp: Stamp, recheck: bool) -> bool:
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
