"""The process of `call_in_child`. It is run by its path, so it imports nothing of hotcold.

It watches its own memory and time, since macOS has no limit on memory that works, and Windows no
timer for CPU time. So the limits are the same everywhere, and hold even if the parent is killed.
"""

import json
import math
import os
import pkgutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

GREETING = b"hotcold: the results begin here\n"
_LONGEST_RESULT = 1 << 16  # characters
_LOOK_EVERY = 0.005  # seconds, in which a thread can fill about 20 MB


class Limits(NamedTuple):
    memory: int  # resident bytes
    stack: int  # bytes
    call_seconds: float  # of CPU time, for one call
    total_seconds: float  # of CPU time, after which no further call begins


def own_process() -> psutil.Process:
    """In a namespace of its own that shares the host's /proc, our id would name another process."""
    return psutil.Process(
        int(Path("/proc/self").readlink().name) if sys.platform == "linux" else None
    )


def _main() -> None:
    name, texts, numbers = json.loads(sys.stdin.buffer.read())
    function, limits, process = pkgutil.resolve_name(name), Limits(*numbers), own_process()
    deadline = math.inf  # in CPU time, of the call in progress

    def call_each() -> None:
        nonlocal deadline
        status, began = 1, time.process_time()
        try:
            _write(GREETING)
            for text in texts:
                deadline = time.process_time() + limits.call_seconds
                result = function(text)
                deadline = math.inf
                _write(json.dumps(result[:_LONGEST_RESULT]).encode() + b"\n")
                if time.process_time() - began > limits.total_seconds:
                    break
            status = 0
        finally:
            os._exit(status)

    _crash_quietly()
    is_running = _start_thread(call_each, limits.stack)
    while is_running():
        if process.memory_info().rss > limits.memory or time.process_time() > deadline:
            break
        time.sleep(_LOOK_EVERY)
    os._exit(1)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)  # as bytes, whose line ends Windows leaves alone
    sys.stdout.buffer.flush()


if sys.platform == "win32":
    import _winapi
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPVOID

    _STACK_SIZE_PARAM_IS_A_RESERVATION = 0x10000
    _Start = ctypes.WINFUNCTYPE(DWORD, LPVOID)
    _started: list[object] = []  # a callback must outlive its thread

    def _crash_quietly() -> None:
        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)

    def _start_thread(work: Callable[[], None], stack: int) -> Callable[[], bool]:
        """`threading.stack_size` cannot give a thread less than python.exe's own 2 MB or more."""
        create = ctypes.WinDLL("kernel32", use_last_error=True).CreateThread
        create.argtypes = LPVOID, ctypes.c_size_t, _Start, LPVOID, DWORD, LPVOID
        create.restype = HANDLE
        _started.append(start := _Start(lambda _: work()))
        thread = create(None, stack, start, None, _STACK_SIZE_PARAM_IS_A_RESERVATION, None)
        if not thread:
            raise ctypes.WinError(ctypes.get_last_error())
        return lambda: _winapi.WaitForSingleObject(thread, 0) == _winapi.WAIT_TIMEOUT

else:
    import resource

    def _crash_quietly() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def _start_thread(work: Callable[[], None], stack: int) -> Callable[[], bool]:
        threading.stack_size(stack)
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread.is_alive


if __name__ == "__main__":
    _main()
