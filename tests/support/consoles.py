"""Ctrl-C for another process on any system, and a Windows console that a test can type into."""

import ctypes
import os
import signal
import struct
import subprocess
import sys
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPDWORD, LPVOID

from hotcold.system.kernel32 import last_error, prototype

WINDOWS = sys.platform == "win32"
# For `Popen`. Windows sends Ctrl-C to a whole console, so the process needs a hidden one.
INTERRUPTIBLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {}
_KEY_EVENT, _CTRL_C_EVENT = 1, 0


def interrupt(process):
    """Ctrl-C, for a process that was started with INTERRUPTIBLE."""
    if WINDOWS:  # only a process on that console can send it
        command = [sys.executable, __file__, str(process.pid)]
        subprocess.run(command, check=True, creationflags=subprocess.DETACHED_PROCESS)
    else:
        process.send_signal(signal.SIGINT)


def _call(name, types, *arguments):
    if not prototype(name, BOOL, *types)(*arguments):
        raise last_error()


class Console:
    """Runs a command as a user does, with standard output in a file. It is made as a RemoteObject,
    whose process has a hidden console of its own."""

    def __init__(self, command, output):
        import msvcrt

        keys, screen = os.open("CONIN$", os.O_RDWR), os.open("CONOUT$", os.O_RDWR)
        self._keys, self._screen = msvcrt.get_osfhandle(keys), msvcrt.get_osfhandle(screen)
        with open(output, "wb") as file:  # noqa: PTH123
            self._process = subprocess.Popen(command, stdin=keys, stdout=file, stderr=screen)

    def type(self, text):
        # An INPUT_RECORD for each: a key that goes down once, with no key code and no modifier.
        records = b"".join(
            struct.pack("<HxxiHHHHI", _KEY_EVENT, True, 1, 0, 0, ord(each), 0) for each in text
        )
        types = HANDLE, LPVOID, DWORD, LPDWORD
        _call("WriteConsoleInputW", types, self._keys, records, len(text), DWORD())

    def press_ctrl_c(self):
        _call("GenerateConsoleCtrlEvent", (DWORD, DWORD), _CTRL_C_EVENT, 0)

    def shown(self):
        """The words on the screen. Wine's console also shows the escape sequences."""
        cells, types = (
            ctypes.create_unicode_buffer(1 << 15),
            (HANDLE, LPVOID, DWORD, DWORD, LPDWORD),
        )
        _call("ReadConsoleOutputCharacterW", types, self._screen, cells, len(cells) - 1, 0, DWORD())
        return " ".join(cells.value.split())

    def status(self):
        return self._process.poll()

    def end(self):
        self._process.kill()
        self._process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _call("FreeConsole", ())  # a virtual environment's launcher may have given it one
    _call("AttachConsole", (DWORD,), int(sys.argv[1]))
    _call("GenerateConsoleCtrlEvent", (DWORD, DWORD), _CTRL_C_EVENT, 0)
