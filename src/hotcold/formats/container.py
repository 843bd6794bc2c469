"""Files that appear whole or not at all, written by one process at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hotcold.errors import StorageError
from hotcold.system import in_use
from hotcold.system.locks import holding
from hotcold.system.paths import check_storable, long_path

# No other program's files end so.
_LOCK, _PARTIAL, _RESUME = ".hotcold-lock", ".hotcold-partial", ".hotcold-resume"


def _beside(path: Path, suffix: str) -> Path:
    return long_path(path).with_name(f".{path.name}{suffix}")


@contextmanager
def storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Lets one process at a time write `path`. `on_wait` may raise, to give up instead."""
    with ExitStack() as stack:
        with storing(path):
            (lock := _beside(path, _LOCK)).parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(holding(lock, on_wait))
        yield


def sweep(folder: Path) -> None:
    """Deletes the hidden files of killed writers, which can be as large as a model."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        # TimeoutError is an OSError: that writer is alive.
        with suppress(OSError), holding(partial.with_suffix(_LOCK), on_wait=None):
            partial.unlink()


@contextmanager
def replacing(path: Path, named: Path | None = None) -> Iterator[BinaryIO]:
    """A file that becomes `path` only if the block ends well. The caller holds the lock. An error
    names the file, or else `named`."""
    partial = _beside(path, _PARTIAL)
    with storing(named or path):
        sweep(partial.parent)
        try:
            in_use.delete(partial)
            with partial.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            in_use.replace(partial, long_path(path))
        finally:
            in_use.delete(partial)


def check_writable(path: Path) -> None:
    """Before long work on a file, what only Windows would refuse at its end."""
    with storing(path):
        check_storable(path)
        in_use.check_unused(path)


def resume_folder(path: Path) -> Path:
    """Where an unfinished attempt to write `path` keeps what the next one can use."""
    return _beside(path, _RESUME)


def resumed_path(folder: Path) -> Path | None:
    """The inverse of `resume_folder`. None for any other name."""
    name = folder.name[1:].removesuffix(_RESUME)
    return folder.with_name(name) if name and folder.name == f".{name}{_RESUME}" else None
