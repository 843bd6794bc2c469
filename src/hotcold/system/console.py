"""The standard streams."""

import io
import os
import stat
import sys
from contextlib import suppress


def set_up_streams() -> None:
    # Python has None for a closed stream, and would print stderr's lines to stdout instead.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115, PTH123
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="replace")  # whatever the terminal can show
        else:  # UTF-8 whatever the locale, and a path's own bytes
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def drop_unwritable_output() -> None:
    """It would fail again, noisily, when Python exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def input_is_redirected() -> bool:
    """Whether it is a pipe, a socket or a file, and not a terminal or /dev/null."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode)


def read_input(most: int) -> bytes:
    """Standard input to its end, or its first `most` bytes."""
    # A parent may leave the pipe non-blocking, and a read then gives only what has come so far.
    if sys.platform != "win32":
        with suppress(OSError):  # a stream without a descriptor always waits
            os.set_blocking(sys.stdin.fileno(), True)
    return sys.stdin.buffer.read(most)
