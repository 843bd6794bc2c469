"""This process's signals and forks."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_signal(number: int, action: Callable[[], object]) -> Iterator[None]:
    """A signal that the parent has chosen to ignore, as for a background job, stays ignored."""
    may_handle = threading.current_thread() is threading.main_thread()
    if not may_handle or signal.getsignal(number) is signal.SIG_IGN:
        yield
        return
    previous = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, previous)


def around_fork(before: Callable[[], object], after: Callable[[], object] = lambda: None) -> None:
    """`after` runs in both the parent and the child."""
    os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)
