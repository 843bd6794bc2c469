"""What Windows says of its cores and its memory, beyond what psutil tells."""

import ctypes
import sys
import winreg
from ctypes import POINTER, c_size_t, c_uint64, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPDWORD, LPVOID, WORD

from hotcold.system.kernel32 import last_error, prototype

assert sys.platform == "win32"

_ERROR_INSUFFICIENT_BUFFER = 122
_RELATION_PROCESSOR_CORE = 0
_PROCESS_SET_INFORMATION = 0x200
_PROCESS_POWER_THROTTLING = 4  # a PROCESS_INFORMATION_CLASS
_EXECUTION_SPEED = 1
_MEMORY_SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


class _GroupAffinity(ctypes.Structure):
    _fields_ = [("mask", c_size_t), ("group", WORD), ("reserved", WORD * 3)]


class _PowerThrottlingState(ctypes.Structure):
    _fields_ = [("version", DWORD), ("control_mask", DWORD), ("state_mask", DWORD)]


class _MemoryStatus(ctypes.Structure):
    _fields_ = [
        ("length", DWORD),
        ("load", DWORD),
        ("total_physical", c_uint64),
        ("available_physical", c_uint64),
        ("total_page_file", c_uint64),
        ("available_page_file", c_uint64),
        ("virtual", c_uint64 * 3),
    ]


_CloseHandle = prototype("CloseHandle", BOOL, HANDLE)
_GetCurrentThread = prototype("GetCurrentThread", HANDLE)
_GetLogicalProcessorInformationEx = prototype(
    "GetLogicalProcessorInformationEx", BOOL, DWORD, LPVOID, LPDWORD
)
_GetThreadGroupAffinity = prototype("GetThreadGroupAffinity", BOOL, HANDLE, POINTER(_GroupAffinity))
_GlobalMemoryStatusEx = prototype("GlobalMemoryStatusEx", BOOL, POINTER(_MemoryStatus))
_OpenProcess = prototype("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_SetProcessInformation = prototype(
    "SetProcessInformation", BOOL, HANDLE, DWORD, POINTER(_PowerThrottlingState), DWORD
)


def core_records() -> bytes:
    """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core of the machine."""
    size = DWORD(0)
    while True:  # the first call only gives the size
        records = ctypes.create_string_buffer(size.value)
        if _GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, records, size):
            return records.raw[: size.value]
        if ctypes.get_last_error() != _ERROR_INSUFFICIENT_BUFFER:
            raise last_error()


def affinity() -> tuple[int, int]:
    """This thread's group of up to 64 CPUs, and a mask of those in it that it may use."""
    found = _GroupAffinity()
    if not _GetThreadGroupAffinity(_GetCurrentThread(), found):
        raise last_error()
    return found.group, found.mask


def forbid_throttling(pid: int) -> bool:
    """Whether Windows has agreed. Early builds of Windows 10 have no throttling, and refuse."""
    if not (process := _OpenProcess(_PROCESS_SET_INFORMATION, False, pid)):
        return False
    state = _PowerThrottlingState(version=1, control_mask=_EXECUTION_SPEED, state_mask=0)
    agreed = _SetProcessInformation(process, _PROCESS_POWER_THROTTLING, state, sizeof(state))
    _CloseHandle(process)
    return bool(agreed)


def committable_bytes() -> int:
    """What this process could still allocate, touched or not, with today's page files."""
    status = _MemoryStatus(length=sizeof(_MemoryStatus))
    if not _GlobalMemoryStatusEx(status):
        raise last_error()
    return int(status.available_page_file)


def page_files() -> list[str]:
    """Each one's setting: its path, and then its first and its largest size in MiB."""
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_SETTINGS) as key:
            settings, kind = winreg.QueryValueEx(key, "PagingFiles")
    except OSError:
        return []
    return list(settings) if kind == winreg.REG_MULTI_SZ else [str(settings)]
