"""The file behind `--profile`, to which the counts of live traffic are added."""

import os
import threading
from pathlib import Path

import numpy as np

from hotcold.errors import Error, StorageError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, add_to_profile, read_profile
from hotcold.progress import say
from hotcold.system.paths import lexists, long_path


class LiveProfile:
    def __init__(self, path: Path, packed: PackedFile) -> None:
        self._path, self._packed = (path := long_path(path)), packed
        shape = packed.config.layers, packed.config.ffn_units
        self._saved = Profile(np.zeros(shape, int), 0)  # of the live counts
        self.earlier = read_profile(path, packed) if lexists(path) else self._saved
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise StorageError(f"cannot write {path}: its folder is missing or read-only")
        self._lock = threading.Lock()

    def save(self, live: Profile) -> None:
        """A failure is reported and the next call tries again: serving matters more."""
        with self._lock:
            try:
                if live.tokens > self._saved.tokens:
                    add_to_profile(self._path, self._packed, live - self._saved)
                    self._saved = live
            except Error as error:
                say(f"hotcold: the profile was not saved: {error}")
