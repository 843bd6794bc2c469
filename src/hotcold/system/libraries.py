"""Shared libraries, which are opened only when they are first needed."""

import ctypes
import os
from collections.abc import Callable
from functools import cache


@cache
def c_function(name: str) -> Callable[..., int] | None:
    """One that takes and gives integers, if the C library has it."""
    return getattr(ctypes.CDLL(None), name, None)


def has_cuda_library() -> bool:
    """Whether the library that comes with NVIDIA's driver loads."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True
