"""The experts that a user's own traffic picked, kept in the cache folder for the next start.

The file is a profile that only makes a start faster, so nothing about it is ever an error.
"""

import threading
import time
from contextlib import suppress

import numpy as np

from hotcold import store
from hotcold.errors import Error
from hotcold.formats.container import locked
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, read_fractions, this_file, write_profile
from hotcold.system import private
from hotcold.system.paths import real_path
from hotcold.weights.popularity import Popularity

_SAVE_EVERY = 60  # seconds, so that a process that is killed loses little
_PACKED_TOKENS = 256  # the packed file's counts weigh as much as so many of the user's tokens
_KEPT_TOKENS = 20_000  # earlier traffic weighs no more than this, so that new habits can replace it


class HotExperts:
    """Any thread may call it."""

    def __init__(self, packed: PackedFile, popularity: Popularity) -> None:
        self.saving = False  # measurements run the model too, and are not the user's traffic
        self._packed, self._popularity, self._identity = packed, popularity, this_file(packed)
        self._none = self._saved = Profile(np.zeros_like(popularity.worth), 0)
        self._due, self._lock = time.monotonic() + _SAVE_EVERY, threading.Lock()
        self._model_path = real_path(packed.path)  # since the working directory may change
        self._path = None
        with suppress(RuntimeError):  # there is no home folder
            self._path = store.hot_experts_path(packed.path)

    def blended_with(self, packed: Profile) -> Profile:
        """The packed file's profile still ranks the experts that the user has seldom met."""
        return self._stored() + packed.at_most(_PACKED_TOKENS)

    def save_if_due(self) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _SAVE_EVERY
            self.save()

    def save(self) -> None:
        """Adds the picks since the last time. After a failure the next call tries again."""
        with self._lock, suppress(Error, OSError):
            path, seen = self._path, Profile(*self._popularity.seen())
            # `hotcold rm` may have removed the model, and this file with it.
            if (
                path
                and self.saving
                and seen.tokens > self._saved.tokens
                and self._model_path.exists()
            ):
                path.parent.parent.mkdir(parents=True, exist_ok=True)
                private.make_folder(path.parent)
                with locked(path, on_wait=_give_up):
                    total = self._stored().at_most(_KEPT_TOKENS) + (seen - self._saved)
                    write_profile(path, self._packed, total, self._identity)
                self._saved = seen

    def _stored(self) -> Profile:
        """No counts, if the file is missing, damaged, or of an earlier model at this path."""
        if self._path:
            with suppress(Error, OSError):
                return read_fractions(self._path, self._packed, self._identity)
        return self._none


def _give_up() -> None:
    raise TimeoutError  # another process is saving, and no step should wait for it
