"""Windows' console and pipes. Each `descriptor` is a file descriptor of the C library."""

import ctypes
import errno
import io
import msvcrt
import os
import re
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPDWORD, LPVOID, MAX_PATH, WCHAR
from typing import Any

from hotcold.system.kernel32 import last_error, prototype

assert sys.platform == "win32"

_STD_OUTPUT_HANDLE = -11
_ESCAPES = 0x1 | 0x4  # ENABLE_PROCESSED_OUTPUT, which ENABLE_VIRTUAL_TERMINAL_PROCESSING needs
_FILE_NAME_INFO = 2  # a FILE_INFO_BY_HANDLE_CLASS
_MINTTY_PIPE = re.compile(r"\\(msys|cygwin)-[0-9a-f]+-pty\d+-from-master")
_LOOK_EVERY = 0.1  # seconds, for Ctrl-C


class _FileName(ctypes.Structure):
    _fields_ = [("size", DWORD), ("name", WCHAR * MAX_PATH)]


_GetConsoleMode = prototype("GetConsoleMode", BOOL, HANDLE, LPDWORD)
_SetConsoleMode = prototype("SetConsoleMode", BOOL, HANDLE, DWORD)
_GetStdHandle = prototype("GetStdHandle", HANDLE, DWORD)
_SetStdHandle = prototype("SetStdHandle", BOOL, DWORD, HANDLE)
_GetFileInformationByHandleEx = prototype(
    "GetFileInformationByHandleEx", BOOL, HANDLE, DWORD, LPVOID, DWORD
)


def is_console(descriptor: int) -> bool:
    return bool(_GetConsoleMode(msvcrt.get_osfhandle(descriptor), DWORD()))


def allow_escapes(descriptor: int) -> bool:
    """Fails for whatever is no console, and for one that is set to its legacy mode."""
    handle, mode = msvcrt.get_osfhandle(descriptor), DWORD()
    return bool(_GetConsoleMode(handle, mode) and _SetConsoleMode(handle, mode.value | _ESCAPES))


@contextmanager
def console_as_output() -> Iterator[None]:
    """For whoever asks Windows for standard output. Python's stream keeps its own handle."""
    previous = _GetStdHandle(_STD_OUTPUT_HANDLE)
    console = os.open("CONOUT$", os.O_RDWR)  # measuring it takes the right to read
    try:
        if not _SetStdHandle(_STD_OUTPUT_HANDLE, msvcrt.get_osfhandle(console)):
            raise last_error()
        yield
    finally:
        _SetStdHandle(_STD_OUTPUT_HANDLE, previous)
        os.close(console)


def is_mintty(descriptor: int) -> bool:
    """Only the name of its pipe tells."""
    handle, found = msvcrt.get_osfhandle(descriptor), _FileName()
    size = ctypes.sizeof(found)
    named = _GetFileInformationByHandleEx(handle, _FILE_NAME_INFO, ctypes.byref(found), size)
    return bool(named and _MINTTY_PIPE.match(found.name))


def pipe_writer(descriptor: int, line_buffering: bool) -> io.TextIOWrapper:
    """One that raises BrokenPipeError once its reader has gone, as on other systems."""
    pipe = io.BufferedWriter(_Pipe(descriptor, "w", closefd=False))
    return io.TextIOWrapper(pipe, "utf-8", line_buffering=line_buffering)


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EINVAL:  # the C library has no number for ERROR_NO_DATA
                raise
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None


def read_pipe(descriptor: int, most: int) -> bytes:
    """On another thread, since Ctrl-C interrupts neither a read nor a wait without an end."""
    data: Future[bytes] = Future()

    def read() -> None:
        try:
            # With a descriptor of its own, since at exit it may still hold that one's lock.
            with os.fdopen(os.dup(descriptor), "rb") as pipe:
                data.set_result(pipe.read(most))
        except BaseException as error:
            data.set_exception(error)

    threading.Thread(target=read, name="input", daemon=True).start()
    while not data.done():
        wait([data], _LOOK_EVERY)
    return data.result()
