"""Pages of memory on Windows. Every array here is contiguous."""

import ctypes
import sys
import weakref
from ctypes import wintypes

import numpy as np

from hotcold.system.kernel32 import last_error, prototype

assert sys.platform == "win32"

_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _MEM_RESET = 0x1000, 0x2000, 0x8000, 0x80000
_PAGE_READWRITE = 4

_BOOL, _DWORD, _POINTER, _SIZE = wintypes.BOOL, wintypes.DWORD, wintypes.LPVOID, ctypes.c_size_t
_VirtualAlloc = prototype("VirtualAlloc", _POINTER, _POINTER, _SIZE, _DWORD, _DWORD)
_VirtualFree = prototype("VirtualFree", _BOOL, _POINTER, _SIZE, _DWORD)
_VirtualUnlock = prototype("VirtualUnlock", _BOOL, _POINTER, _SIZE)
_GetCurrentProcess = prototype("GetCurrentProcess", wintypes.HANDLE)
_Prefetch = prototype(
    "PrefetchVirtualMemory", _BOOL, wintypes.HANDLE, _SIZE, _POINTER, wintypes.ULONG
)


class _Range(ctypes.Structure):
    _fields_ = (("address", _POINTER), ("size", _SIZE))


class _Pages:
    """The base of an array, which frees its memory. An anonymous `mmap` would count as shared."""

    def __init__(self, size: int) -> None:
        if not (address := _VirtualAlloc(None, size, _MEM_RESERVE | _MEM_COMMIT, _PAGE_READWRITE)):
            raise last_error()
        freeing = weakref.finalize(self, _VirtualFree, address, 0, _MEM_RELEASE)
        freeing.atexit = False  # other threads may still be at work then
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),  # not read-only
        }


def allocate(size: int) -> np.ndarray:
    return np.asarray(_Pages(size))


def discard(pages: np.ndarray) -> None:
    """They stay committed, so that writing them again cannot fail."""
    _VirtualAlloc(pages.ctypes.data, pages.nbytes, _MEM_RESET, _PAGE_READWRITE)
    leave_working_set(pages)


def leave_working_set(pages: np.ndarray) -> None:
    """This is what unlocking does to pages that are not locked, though it reports an error."""
    _VirtualUnlock(pages.ctypes.data, pages.nbytes)


def prefetch(pages: np.ndarray) -> None:
    """Only a hint, so a failure does not matter."""
    _Prefetch(_GetCurrentProcess(), 1, ctypes.byref(_Range(pages.ctypes.data, pages.nbytes)), 0)
