"""How the modules for Windows call it."""

import ctypes
import sys
from typing import Any


def prototype(name: str, result: type, *arguments: type) -> Any:
    """The function of this name, which checks its arguments against these types."""
    if sys.platform != "win32":
        raise NotImplementedError
    # Not `ctypes.windll`, whose functions and their types are shared with every other library.
    function = ctypes.WinDLL("kernel32", use_last_error=True)[name]
    function.restype, function.argtypes = result, arguments
    return function


def last_error() -> OSError:
    """That of this thread's last call, as the fitting subclass."""
    if sys.platform != "win32":
        raise NotImplementedError
    code = ctypes.get_last_error()
    return ctypes.WinError(code, ctypes.FormatError(code).rstrip(". \r\n"))  # as Python's own are
