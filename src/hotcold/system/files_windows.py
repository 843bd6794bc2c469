"""An open file on Windows.

Python's own files will not do: they go through the cache, have one position for all threads, and
forbid others to delete them.
"""

import ctypes
import errno
import os
import sys
from collections.abc import Callable
from ctypes import wintypes
from pathlib import Path

import numpy as np

from hotcold.system.kernel32 import last_error, prototype
from hotcold.system.mapping import lazy_bytes
from hotcold.system.paths import long_path

assert sys.platform == "win32"

_GENERIC_READ, _GENERIC_WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_READ_WRITE_DELETE = 7
_CREATE_NEW, _OPEN_EXISTING = 1, 3
_FLAG_NO_BUFFERING = 0x20000000
_FLAG_OVERLAPPED = 0x40000000  # without it, threads that share a handle take turns
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_ERROR_HANDLE_EOF, _ERROR_IO_PENDING = 38, 997
_REFUSALS = (1, 50, 87)  # ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED, ERROR_INVALID_PARAMETER
_BAD_DISK = (23, 1117, 1392)  # ERROR_CRC, ERROR_IO_DEVICE, ERROR_FILE_CORRUPT
_FILE_BASIC_INFO = 0
_TRIAL_READ = 4096  # bytes
_TICK = 100  # nanoseconds: the unit of a file's times
_TICKS_TO_1970 = 116_444_736_000_000_000  # from 1601


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("status", ctypes.c_size_t),
        ("transferred", ctypes.c_size_t),
        ("offset", ctypes.c_uint64),  # Offset and OffsetHigh
        ("event", wintypes.HANDLE),
    )


class _BasicInfo(ctypes.Structure):
    _fields_ = (
        ("created", ctypes.c_int64),
        ("accessed", ctypes.c_int64),
        ("written", ctypes.c_int64),
        ("changed", ctypes.c_int64),
        ("attributes", wintypes.DWORD),
    )


_BOOL, _DWORD, _HANDLE, _POINTER = wintypes.BOOL, wintypes.DWORD, wintypes.HANDLE, wintypes.LPVOID
_CreateFile = prototype(
    "CreateFileW", _HANDLE, wintypes.LPCWSTR, _DWORD, _DWORD, _POINTER, _DWORD, _DWORD, _HANDLE
)
_CreateEvent = prototype("CreateEventW", _HANDLE, _POINTER, _BOOL, _BOOL, wintypes.LPCWSTR)
_CloseHandle = prototype("CloseHandle", _BOOL, _HANDLE)
_ReadFile = prototype("ReadFile", _BOOL, _HANDLE, _POINTER, _DWORD, _POINTER, _POINTER)
_WriteFile = prototype("WriteFile", _BOOL, _HANDLE, _POINTER, _DWORD, _POINTER, _POINTER)
_GetOverlappedResult = prototype("GetOverlappedResult", _BOOL, _HANDLE, _POINTER, _POINTER, _BOOL)
_CancelIoEx = prototype("CancelIoEx", _BOOL, _HANDLE, _POINTER)
_GetFileSizeEx = prototype("GetFileSizeEx", _BOOL, _HANDLE, _POINTER)
_GetFileInformation = prototype(
    "GetFileInformationByHandleEx", _BOOL, _HANDLE, ctypes.c_int, _POINTER, _DWORD
)


class OpenFile:
    def __init__(self, path: Path, *, uncached: bool, new: bool = False) -> None:
        """A `new` one must not exist, may be written, and has the rights of its folder."""
        self._path, self._appended = path, 0
        self._access = _GENERIC_READ | (_GENERIC_WRITE if new else 0)
        self._handle = self._open(_CREATE_NEW if new else _OPEN_EXISTING, 0)
        try:
            self.direct = uncached and self._bypass_cache()
        except OSError:
            self.close()
            raise

    def stamp(self) -> tuple[int, int, int]:
        """`os.stat` has the time of creation in place of that of the last change."""
        size, info = ctypes.c_int64(), _BasicInfo()
        if not _GetFileSizeEx(self._handle, ctypes.byref(size)) or not _GetFileInformation(
            self._handle, _FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info)
        ):
            raise last_error()
        written, changed = ((t - _TICKS_TO_1970) * _TICK for t in (info.written, info.changed))
        return size.value, written, changed

    def read(self, offset: int, into: np.ndarray) -> int:
        return _transfer(_ReadFile, self._handle, offset, into)

    def append(self, data: np.ndarray) -> None:
        while len(data):
            done = _transfer(_WriteFile, self._handle, self._appended, data)
            data, self._appended = data[done:], self._appended + done

    def close(self) -> None:
        _CloseHandle(self._handle)

    def _open(self, disposition: int, flags: int) -> int:
        return _open(self._path, self._access, disposition, flags | _FLAG_OVERLAPPED)

    def _bypass_cache(self) -> bool:
        """Changes to an unbuffered handle. False if the file system refuses."""
        spare = None
        try:
            spare = self._open(_OPEN_EXISTING, _FLAG_NO_BUFFERING)
            # Some take the flag and refuse the read, as does a disk with larger sectors.
            _transfer(_ReadFile, spare, 0, lazy_bytes(_TRIAL_READ, huge_pages=False))
            self._handle, spare = spare, self._handle
        except OSError as error:
            if error.winerror not in _REFUSALS:
                raise
            return False
        finally:
            if spare:
                _CloseHandle(spare)
        return True


def try_right_to_delete(path: Path) -> None:
    """Raises as deleting it would, if anyone has it open or mapped and does not allow that."""
    _CloseHandle(_open(path, _DELETE, _OPEN_EXISTING, 0))


def _open(path: Path, access: int, disposition: int, flags: int) -> int:
    name, sharing = os.fspath(long_path(path)), _SHARE_READ_WRITE_DELETE
    handle: int = _CreateFile(name, access, sharing, None, disposition, flags, None)
    if handle == _INVALID_HANDLE:
        raise last_error()
    return handle


def _transfer(call: Callable[..., int], handle: int, offset: int, buffer: np.ndarray) -> int:
    """Reads or writes a contiguous array, and waits. Returns the bytes, which are 0 at the end."""
    # An event of its own, since the handle is signalled by any thread's transfer.
    if not (event := _CreateEvent(None, True, False, None)):
        raise last_error()
    request, done = ctypes.byref(_Overlapped(offset=offset, event=event)), wintypes.DWORD()
    try:
        begun = call(handle, buffer.ctypes.data, buffer.nbytes, None, request)
        if begun or ctypes.get_last_error() == _ERROR_IO_PENDING:  # noqa: SIM102
            if _GetOverlappedResult(handle, request, ctypes.byref(done), True):
                return done.value
        failure = last_error()
    except BaseException:  # Ctrl-C: the system must be done with the buffer before it is freed
        if _CancelIoEx(handle, request):
            _GetOverlappedResult(handle, request, ctypes.byref(done), True)
        raise
    finally:
        _CloseHandle(event)
    if failure.winerror in _BAD_DISK:  # which Python would call a lack of permission, or the like
        raise OSError(errno.EIO, failure.strerror)
    if failure.winerror != _ERROR_HANDLE_EOF:
        raise failure
    return 0
