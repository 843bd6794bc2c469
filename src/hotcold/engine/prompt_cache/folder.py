"""The folder that all models' prompts share, and its limit on size.

It holds MODEL.prompts/BLOCK/FILE. A file's modification time is that of its last use. One process
at a time writes, under a lock, and keeps the total in a small file so that none need list the rest.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from hotcold import store
from hotcold.errors import StorageError
from hotcold.system import in_use, private
from hotcold.system.paths import real_path, user_path

_LOCK, _TOTAL, _PARTIAL = "lock", "total", "partial"
_SUFFIX = ".prompts"  # the top folder may be a link to one that holds the user's own files too
_ENTRY = 4096  # bytes counted for each file's folder
_FIXED = 3 * _ENTRY  # the top folder, a model's, and the total
_SLACK = 32  # a full cache frees this part of its limit more than it must, to be listed seldom
_REMOVAL_WAIT = 30  # seconds


class _File(NamedTuple):
    used: int  # nanoseconds
    size: int  # with its folder
    path: str  # as `os.fspath` gives it


def root() -> Path:
    return store.folder().parent / "prompt-cache"


def folder_of(packed: Path) -> Path:
    """It follows from the path alone, so it is found when that file is damaged, new or gone."""
    real = real_path(packed)
    key = hashlib.sha256(os.fsencode(os.path.normcase(str(real)))).hexdigest()[:8]
    return root() / f"{_short(store.name_of(real))}-{key}{_SUFFIX}"


def model_folders(model: str | None = None) -> set[Path]:
    """All that exist, or those of the packed file with this name or path, and of a source's
    files that have left the cache."""
    found = set(root().glob(f"*{_SUFFIX}"))
    if model is None:
        return found
    by_path = folder_of(user_path(model))
    names = {path: path.name.rpartition("-")[0] for path in found}
    of_source = re.compile(rf"{re.escape(store.short_name(model))}-[\w.]+-[0-9a-f]{{8}}(-|$)")
    orphans = found - set(map(folder_of, store.paths()))
    named = {path for path in found if path == by_path or names[path] == model}
    return named | {path for path in orphans if of_source.match(names[path])}


def remove(folders: Collection[Path]) -> None:
    """Of some models, and whatever a killed writer left."""
    try:
        if not (folders or (root() / _PARTIAL).exists()):
            return
        with private.locking(root() / _LOCK, _REMOVAL_WAIT):
            in_use.delete(root() / _PARTIAL)
            for folder in folders:
                in_use.delete_folder(folder)
    except OSError as error:
        raise StorageError(f"cannot remove prompts from {root()}: {cause(error)}") from error


def cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "another process holds its lock"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def discard(path: Path) -> None:
    """The total stays too high, until that makes a writer list the files."""
    with suppress(OSError):
        path.unlink()


def touch(path: Path, used: int) -> None:
    with suppress(OSError):
        os.utime(path, ns=(used, used))


class Folder:
    def __init__(self, limit: int) -> None:
        self.path, self._limit = root(), limit
        self._listed = False  # the total is believed only after that, since a crash may spoil it

    def tidy(self) -> None:
        """After a killed writer, or a higher limit. Otherwise it reads only the total."""
        with suppress(OSError):
            if (self.path / _PARTIAL).exists() or (self._total() or 0) > self._limit:
                with self._locked(0):
                    private.write_text(self.path / _TOTAL, str(self._evict(0, spared=())))

    def add(
        self, path: Path, size: int, write: Callable[[Path], None], spared: set[Path], wait: float
    ) -> bool:
        """Has `write` make a file of `size` bytes, which appears whole or not at all. Returns False
        if it does not fit beside the `spared` ones. Raises TimeoutError if others write for `wait`
        seconds, and any other OSError."""
        size += _ENTRY
        self.path.parent.mkdir(parents=True, exist_ok=True)
        private.make_folder(self.path)
        with self._locked(wait):
            total = self._total() if self._listed else None
            if total is None or total + size > self._limit:
                total = self._evict(size, set(map(os.fspath, spared)))
            fits = total + size <= self._limit
            # First, so that a kill can only leave it too high.
            private.write_text(self.path / _TOTAL, str(total + size if fits else total))
            if fits:
                self._write(path, write)
        return fits

    def _write(self, path: Path, write: Callable[[Path], None]) -> None:
        partial = self.path / _PARTIAL
        try:
            write(partial)
            private.make_folder(path.parent.parent)
            private.make_folder(path.parent)
            in_use.replace(partial, path, brief=True)
        finally:
            discard(partial)

    @contextmanager
    def _locked(self, wait: float) -> Iterator[None]:
        with private.locking(self.path / _LOCK, wait):
            in_use.delete(self.path / _PARTIAL, brief=True)  # its writer is dead
            yield

    def _total(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self.path / _TOTAL).read_bytes())
        return None

    def _evict(self, needed: int, spared: Collection[str]) -> int:
        """Frees room, unless the spared files leave too little anyway. Returns the total."""
        files = sorted(file for model in model_folders() for file in _files(model, depth=2))
        self._listed = True
        total = _FIXED + sum(file.size for file in files)
        others = [file for file in files if file.path not in spared]
        if total - sum(file.size for file in others) + needed > self._limit:
            needed = 0
        if total + needed > self._limit:
            for file in others:
                if total + needed <= self._limit - self._limit // _SLACK:
                    break
                try:
                    in_use.delete(path := Path(file.path), brief=True)
                except in_use.InUse:
                    continue
                total -= file.size
                with suppress(OSError):  # unless they hold more
                    path.parent.rmdir()
                    path.parent.parent.rmdir()
        return total


def _files(folder: Path | str, depth: int) -> Iterator[_File]:
    """Those that lie so deep. It removes empty folders on its way."""
    entries = []
    with suppress(FileNotFoundError), os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        with suppress(FileNotFoundError):  # a reader has discarded it
            if depth > 1 and entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path, depth - 1)
            elif depth == 1 and entry.is_file(follow_symlinks=False):
                status = entry.stat()
                yield _File(status.st_mtime_ns, status.st_size + _ENTRY, entry.path)
    with suppress(OSError):  # unless it holds something
        Path(folder).rmdir()


def _short(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:128]
