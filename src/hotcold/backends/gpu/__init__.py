"""The GPU backend. Its modules import PyTorch and Triton; this file imports neither."""

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hotcold.errors import Error
from hotcold.system.libraries import has_cuda_library

if TYPE_CHECKING:
    from hotcold.backends.gpu.device import Device

ALIGNMENT = 128  # bytes: where each array starts
PARTIAL_SUMS = 128  # rows that a kernel may split a few tokens' sums into
MOST_PARTS = 64  # of one token's
KEPT_TOKENS = 64  # of short steps, whose inputs a recurrent layer keeps in order to take them back
GROUP_EXPERTS = 64  # the most that stream to the GPU in one copy
SLOT_STEP = 64  # the KV cache has a multiple of this many slots


class DeviceError(Error):
    """A GPU that is missing, full or wrong."""


class OutOfMemory(DeviceError):
    """Another program may have taken the memory since the model was placed."""


def tiles_of(size: int, tile: int) -> int:
    return -(-size // tile)


def padded_size(size: int) -> int:
    """The power of two that a kernel holds so many values in. Tensor cores need 16."""
    return max(16, 1 << (size - 1).bit_length())


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def list_bytes(picks: int) -> int:
    """Of the tokens, slots and weights that cross with a group of streamed experts."""
    return 3 * aligned(4 * picks)


def has_driver() -> bool:
    """Whether an NVIDIA GPU may be there, found without the seconds that PyTorch takes to load."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and has_cuda_library()


def release_freed_vram() -> None:
    """Gives the driver what PyTorch has kept of deleted tensors. It loads no library."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # does nothing unless a GPU has been used


def open_device(kind: str) -> "Device":
    """`kind` is "cuda" or "emulated"."""
    if kind == "cuda" and not has_driver():
        raise DeviceError("there is no NVIDIA driver, or CUDA_VISIBLE_DEVICES hides every GPU")
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise DeviceError(f'the GPU needs {" and ".join(missing)}: pip install "hotcold[gpu]"')
    if kind == "cuda":
        from hotcold.backends.gpu.cuda import CudaDevice

        return CudaDevice()
    from hotcold.backends.gpu.emulated import EmulatedDevice

    return EmulatedDevice()
