"""The `hotcold` process: its signals, its streams, and one line for every mistake.

Until `main` runs, Ctrl-C gives a traceback, so this module imports nothing slow.
"""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hotcold.errors import Error
from hotcold.progress import say

_INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    # There is nothing to clean up yet, and an import can turn KeyboardInterrupt into other errors.
    with _on_signal(signal.SIGINT, lambda: os._exit(_INTERRUPTED)):
        import typer

        from hotcold.cli.commands import app

        arguments = sys.argv[1:] if arguments is None else arguments
        _set_up_streams()
    try:
        # `kill` and `timeout` then leave no partial file, as Ctrl-C leaves none.
        with _on_signal(signal.SIGTERM, lambda: sys.exit(128 + signal.SIGTERM)):
            status = app(list(arguments) or ["--help"], prog_name="hotcold", standalone_mode=False)
        sys.stdout.flush()  # here, where a failure can still be reported
        return status or 0
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except Error as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory")
    except OSError as error:
        _drop_unwritable_output()
        return 1 if isinstance(error, BrokenPipeError) else _fail(str(error))
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            return _INTERRUPTED  # in a late import, such as that of a compiled module
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        return _fail(error.format_message(), status=2)


def _set_up_streams() -> None:
    # Python has None for a closed stream, and would print stderr's lines to stdout instead.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115, PTH123
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="replace")  # whatever the terminal can show
        else:  # UTF-8 whatever the locale, and a path's own bytes
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


@contextmanager
def _on_signal(number: int, action: Callable[[], object]) -> Iterator[None]:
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


def _drop_unwritable_output() -> None:
    """It would fail again, noisily, when Python exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int = 1) -> int:
    say("hotcold: " + " ".join(message.splitlines()))
    return status
