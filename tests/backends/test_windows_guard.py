"""The guard of a mapped file on Windows, where a test cannot make a disk fail."""

import ctypes
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from platforms import windows_only

from hotcold.backends import _native

pytestmark = windows_only
SIZE = 1 << 20
EXCEPTION_IN_PAGE_ERROR, STATUS_DEVICE_NOT_CONNECTED, READ = 0xC0000006, 0xC000009D, 0
PAGE_NOACCESS = 1


@pytest.fixture
def mapped(tmp_path):
    (tmp_path / "ones").write_bytes(b"\1" * SIZE)
    with (tmp_path / "ones").open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def test_an_unplugged_drive_leaves_zeros_and_a_mark(mapped):
    guard = _native.MappingGuard(mapped)
    assert mapped.sum() == SIZE and not guard.faulted
    details = (ctypes.c_size_t * 3)(READ, mapped[5000:].ctypes.data, STATUS_DEVICE_NOT_CONNECTED)
    ctypes.windll.kernel32.RaiseException(ctypes.c_uint32(EXCEPTION_IN_PAGE_ERROR), 0, 3, details)
    assert guard.faulted and not mapped.any()


def test_threads_whose_reads_fail_together_all_go_on(mapped):
    guard = _native.MappingGuard(mapped)
    start, size = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(SIZE)
    before = ctypes.byref(ctypes.c_uint32())
    assert ctypes.windll.kernel32.VirtualProtect(start, size, PAGE_NOACCESS, before)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(np.sum, np.split(mapped, 8))) == [0] * 8
    assert guard.faulted


def test_a_fault_elsewhere_is_left_to_others():
    program = (
        "import ctypes, numpy; from hotcold.backends import _native;"
        "guard = _native.MappingGuard(numpy.ones(8, 'uint8')); ctypes.string_at(16, 1)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert b"OSError: exception: access violation" in done.stderr
