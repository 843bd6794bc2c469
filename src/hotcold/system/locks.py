"""Locks between processes. The system frees one whose holder dies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def holding(path: Path, on_wait: Callable[[], None] | None) -> Iterator[None]:
    """`path` is the lock's own file. If another process holds it, this calls `on_wait` and waits,
    or with None raises TimeoutError."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if on_wait is None:
            raise
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        # Deleted while held: filelock starts again if the file that it wins has lost its name.
        # Windows refuses that, so there filelock deletes it afterwards, unless another has it open.
        with suppress(OSError):
            path.unlink()
        lock.release()
