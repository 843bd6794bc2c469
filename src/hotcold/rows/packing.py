"""Padding rows, and packing their codes into bytes."""

import numpy as np


def pad(matrix: np.ndarray, multiple: int, dtype: type = np.float32) -> np.ndarray:
    """A copy with zeros after each row, up to a multiple of columns."""
    count, length = matrix.shape
    padded: np.ndarray = np.zeros((count, length + -length % multiple), dtype)
    padded[:, :length] = matrix
    return padded


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpack`, for runs of 32 bytes."""
    fields = 8 // bits
    if codes.shape[1] % (32 * fields):
        codes = pad(codes, 32 * fields, np.uint8)
    runs = codes.reshape(len(codes), -1, fields, 32)
    packed: np.ndarray = runs[:, :, 0]
    for index in range(1, fields):  # NumPy multiplies bytes faster than it shifts them
        packed = packed | runs[:, :, index] * np.uint8(1 << bits * index)
    return packed.reshape(len(codes), -1)


def unpack(data: np.ndarray, run: int, bits: int = 4) -> np.ndarray:
    """Each `run` bytes hold that many columns in their lowest bits, the next above them, and on."""
    count, size = data.shape
    runs = data.reshape(count, size // run, run)
    fields = [runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.concatenate(fields, axis=2).reshape(count, len(fields) * size)
