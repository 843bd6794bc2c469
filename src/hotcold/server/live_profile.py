"""The file behind `--profile`: the counts that it held at the start, plus those of live traffic."""

import os
import threading
from pathlib import Path

import numpy as np

from hotcold.errors import Error, StorageError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, read_profile, write_profile
from hotcold.progress import say


class LiveProfile:
    def __init__(self, path: Path, packed: PackedFile) -> None:
        self._path, self._packed = path, packed
        shape = packed.config.layers, packed.config.ffn_units
        found = os.path.lexists(path)
        self.earlier = read_profile(path, packed) if found else Profile(np.zeros(shape, int), 0)
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise StorageError(f"cannot write {path}: its folder is missing or read-only")
        self._saved, self._lock = 0, threading.Lock()

    def save(self, live: Profile) -> None:
        """A failure is reported and the next call tries again: serving matters more."""
        total = Profile(self.earlier.counts + live.counts, self.earlier.tokens + live.tokens)
        with self._lock:
            try:
                if live.tokens > self._saved:
                    write_profile(self._path, self._packed, total)
                    self._saved = live.tokens
            except Error as error:
                say(f"hotcold: the profile was not saved: {error}")
