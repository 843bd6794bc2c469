"""Shared libraries, which are opened only when they are first needed."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache


@cache
def glibc_function(name: str) -> Callable[..., int] | None:
    """One that takes and gives integers, if this is Linux and its C library has it."""
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def has_cuda_library() -> bool:
    """Whether the library that comes with NVIDIA's driver loads."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True
