"""This process's signals, forks, threads and speed."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# What asks a process to end in good order. Nothing can send SIGTERM to another process on Windows,
# so scripts and service managers send Ctrl-Break.
if sys.platform == "win32":
    TERMINATE = signal.SIGBREAK
else:
    TERMINATE = signal.SIGTERM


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
    if sys.platform != "win32":  # which cannot fork
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def switch_threads_every(seconds: float) -> None:
    """Windows' Python waits for its lock in whole milliseconds, and would spin for less."""
    sys.setswitchinterval(max(seconds, 0.001) if sys.platform == "win32" else seconds)


def keep_full_speed(pid: int) -> None:
    """Windows would move a process to slow cores and a low clock when its window is not in front.
    That choice belongs to whoever owns the process, so the library never makes it."""
    if sys.platform == "win32":
        from hotcold.system.machine_windows import forbid_throttling

        forbid_throttling(pid)
