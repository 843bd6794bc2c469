"""Files that appear whole or not at all, written by one process at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from hotcold.errors import StorageError

_LOCK, _PARTIAL = ".hotcold-lock", ".hotcold-partial"  # no other program's files end so


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


@contextmanager
def storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Lets one process at a time write `path`. The system frees the lock if its holder dies."""
    lock = FileLock(_beside(path, _LOCK))
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
    try:
        yield
    finally:
        _release(lock)


def _release(lock: BaseFileLock) -> None:
    # Deleted while still held: filelock starts again if the file that it wins has lost its name.
    with suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release()


def sweep(folder: Path) -> None:
    """Deletes the hidden files of killed writers, which can be as large as a model."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        lock = FileLock(partial.with_suffix(_LOCK))
        with suppress(OSError):  # Timeout is one: that writer is alive
            lock.acquire(blocking=False)
            try:
                partial.unlink()
            finally:
                _release(lock)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` only if the block ends well. The caller holds the lock."""
    partial = _beside(path, _PARTIAL)
    with storing(path):
        sweep(path.parent)
        try:
            partial.unlink(missing_ok=True)
            with partial.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def resume_folder(path: Path) -> Path:
    """Where an unfinished attempt to write `path` keeps what the next one can use."""
    return _beside(path, ".hotcold-resume")
