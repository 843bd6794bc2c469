"""The standard streams."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

if sys.platform == "win32":
    from hotcold.system import console_windows as windows


def set_up_streams() -> None:
    """A file or a pipe gets UTF-8 whatever the locale, and a text's own line ends."""
    # With "surrogateescape", a path comes out as its own bytes.
    for name, errors in (("stdout", "surrogateescape"), ("stderr", "backslashreplace")):
        # Python has None for a closed stream, and would print stderr's lines to stdout instead.
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115, PTH123
        if sys.platform == "win32" and stat.S_ISFIFO(_kind(stream)):
            stream = windows.pipe_writer(stream.fileno(), line_buffering=name == "stderr")
        setattr(sys, name, stream)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if not is_terminal(stream):
            stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")
        elif name == "stdout":
            stream.reconfigure(errors="replace")  # whatever the terminal can show


def is_terminal(stream: TextIO | None) -> bool:
    if stream is None or not stream.isatty():
        return False
    if sys.platform == "win32" and _kind(stream):  # `isatty` holds for any device there, even NUL
        return windows.is_console(stream.fileno())
    return True


def allow_escapes(stream: TextIO) -> bool:
    """Whether it is a terminal that obeys escape sequences. Windows' does only once it is asked."""
    if sys.platform == "win32" and _kind(stream):
        return windows.allow_escapes(stream.fileno())
    return stream.isatty()


@contextmanager
def editing_on_stderr() -> Iterator[None]:
    """On Windows, prompt_toolkit measures standard output, whichever stream it draws on."""
    if sys.platform == "win32" and is_terminal(sys.stdin):
        with windows.console_as_output():
            yield
    else:
        yield


def write_error(text: str) -> None:
    """Not through sys.stderr, whose lock a thread that waits here would keep at exit. Unlike
    `os.write`, a file object gives Windows' console characters, and not bytes of its code page."""
    with open(2, "wb", closefd=False) as stream:
        stream.write(text.encode(errors="replace"))


def drop_unwritable_output() -> None:
    """It would fail again, noisily, when Python exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def input_is_redirected() -> bool:
    """Whether it is a pipe, a socket or a file, and not a terminal or the null device."""
    kind = _kind(sys.stdin)
    is_data = stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind) or stat.S_ISREG(kind)
    return is_data and not input_is_mintty()


def input_is_mintty() -> bool:
    """Whether it is Git Bash's window, which may give a Windows program a pipe for a terminal."""
    if sys.platform == "win32" and stat.S_ISFIFO(_kind(sys.stdin)):
        return windows.is_mintty(sys.stdin.fileno())
    return False


def read_input(most: int) -> bytes:
    """Standard input to its end, or its first `most` bytes."""
    # A parent may leave the pipe non-blocking, and a read then gives only what has come so far.
    if sys.platform != "win32" or sys.version_info >= (3, 12):
        with suppress(OSError):  # a stream without a descriptor always waits
            os.set_blocking(sys.stdin.fileno(), True)
    if sys.platform == "win32" and stat.S_ISFIFO(_kind(sys.stdin)):
        return windows.read_pipe(sys.stdin.fileno(), most)
    return sys.stdin.buffer.read(most)


def _kind(stream: TextIO | None) -> int:
    """The mode of its file, or 0 if it has none."""
    try:
        return os.fstat(stream.fileno()).st_mode if stream else 0
    except (OSError, ValueError):
        return 0
