"""Notes and progress on stderr: a bar on a terminal, a few plain lines in a log."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from hotcold.system.console import allow_escapes

_LOG_EVERY = 15  # seconds
_LONGEST = 1e8  # seconds that are ever said to be left
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Advance(Protocol):
    def __call__(self, size: float = 1, earlier: bool = False) -> None:
        """Reports this much of a step. What an `earlier` run did says nothing of the time left."""


def no_progress(size: float = 1, earlier: bool = False) -> None:
    pass


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: "" if found[0] == "\r" else "\ufffd", text)


def say(message: str) -> None:
    """Messages quote the names of files and models, which may hold anything."""
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def say_if_slow(message: str, seconds: float = _LOG_EVERY, quiet: bool = False) -> Iterator[None]:
    """Explains a wait, if the block takes longer than this."""
    timer = threading.Timer(seconds, say, [message])
    if not quiet:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def progress(title: str, steps: float, quiet: bool = False) -> Iterator[Advance]:
    """Gives a function to call after each step."""
    if quiet:
        yield no_progress
        return
    say(title)  # on a line of its own: a long path would crowd out the time left
    clock = _Clock(steps)
    with (_bar if allow_escapes(sys.stderr) else _log)(clock) as show:

        def advance(size: float = 1, earlier: bool = False) -> None:
            clock.add(size, earlier)
            show()

        yield advance


class _Clock:
    def __init__(self, steps: float) -> None:
        self._steps, self._start = steps or 1, time.monotonic()
        self.share = self._timed = 0.0

    def add(self, size: float, earlier: bool) -> None:
        self.share += size / self._steps
        self._timed += 0 if earlier else size / self._steps

    def time_left(self) -> str:
        """Empty until it is known, and once the work is done."""
        if self._timed <= 0 or self.share > 1 - 1e-9:
            return ""
        seconds = (time.monotonic() - self._start) / self._timed * (1 - self.share)
        return f"{timedelta(seconds=round(min(seconds, _LONGEST)))} left"


@contextmanager
def _bar(clock: _Clock) -> Iterator[Callable[[], None]]:
    # Deferred, since a start that prepares nothing should not wait for it.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = BarColumn(), TaskProgressColumn(), "{task.description}"
    # Rich would judge Windows' console by standard output, which may be a file.
    with Progress(*columns, console=Console(stderr=True, legacy_windows=False)) as bar:
        task = bar.add_task("", total=1)
        yield lambda: bar.update(
            task, completed=round(clock.share, 6), description=clock.time_left()
        )


@contextmanager
def _log(clock: _Clock) -> Iterator[Callable[[], None]]:
    logged = time.monotonic()

    def show() -> None:
        nonlocal logged
        if time.monotonic() - logged > _LOG_EVERY and (left := clock.time_left()):
            logged = time.monotonic()
            say(f"  {clock.share:.0%}, {left}")

    yield show
