"""Notes and progress on stderr: a bar on a terminal, a few plain lines in a log."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

_LOG_EVERY = 15  # seconds
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Advance(Protocol):
    def __call__(self, size: float = 1) -> None:
        """Reports this much of a step."""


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
        yield lambda size=1: None
    elif sys.stderr.isatty():
        # Deferred, since a start that prepares nothing should not wait for it.
        from rich.console import Console
        from rich.progress import Progress

        say(title)  # on a line of its own: a long path would crowd out the time left
        with Progress(console=Console(stderr=True), speed_estimate_period=3600) as bar:
            task = bar.add_task("", total=steps)
            yield lambda size=1: bar.advance(task, size)
    else:
        say(title)
        start = logged = time.monotonic()
        done = 0.0

        def advance(size: float = 1) -> None:
            nonlocal done, logged
            done += size
            if done < steps and (now := time.monotonic()) - logged > _LOG_EVERY:
                logged, left = now, round((now - start) / done * (steps - done))
                say(f"  {done / steps:.0%}, {timedelta(seconds=left)} left")

        yield advance
