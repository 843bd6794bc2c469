"""Progress on stderr: a bar on a terminal, a few plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_LOG_EVERY = 15  # seconds


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, steps: int, quiet: bool = False) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step."""
    if quiet:
        yield lambda: None
    elif sys.stderr.isatty():
        # Deferred, since a start that prepares nothing should not wait for it.
        from rich.console import Console
        from rich.progress import Progress

        say(title)  # on a line of its own: a long path would crowd out the time left
        with Progress(console=Console(stderr=True), speed_estimate_period=3600) as bar:
            task = bar.add_task("", total=steps)
            yield lambda: bar.advance(task)
    else:
        say(title)
        start = logged = time.monotonic()
        done = 0

        def advance() -> None:
            nonlocal done, logged
            done += 1
            if done < steps and (now := time.monotonic()) - logged > _LOG_EVERY:
                logged, left = now, round((now - start) / done * (steps - done))
                say(f"  {done / steps:.0%}, {timedelta(seconds=left)} left")

        yield advance
