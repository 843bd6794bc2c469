"""The device under test.

HOTCOLD_TEST_DEVICE=cuda runs these tests on a real GPU, as `make gpu-check` does.
"""

import os

import numpy as np
import pytest
import torch

from hotcold.backends.gpu import open_device

pytest.importorskip("triton", reason="Triton has wheels only for Linux")
KIND = os.environ.get("HOTCOLD_TEST_DEVICE", "emulated")


def new_device():
    return open_device(KIND)


def new_backend(device, size=1 << 22):
    from hotcold.backends.gpu.backend import GpuBackend
    from hotcold.backends.gpu.products import Products

    arena = device.arena(size)
    return GpuBackend(Products(arena, 64 * 448, 256), arena, arena.zeros([4], torch.int64))


def stream_from(model, tokens):
    """Shorter prompts than usual stream, since the interpreter's time goes by tokens."""
    if hasattr(model, "gpu"):
        model.gpu.stream_from = tokens


def error(found, expected):
    """Relative to the RMS, in the worst row."""
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
