"""The Hadamard transform, which spreads a row's outliers over its columns."""

from functools import cache

import numpy as np


def hadamard(matrix: np.ndarray) -> np.ndarray:
    """Transforms each row in blocks of 256 while they fit, then 128, then 64. Its own inverse.

    A block is a small grid, multiplied by signs from both sides. Products so small wake no BLAS
    threads, and sums of stored levels are exact, so an embedding is the same in any batch.
    """
    count, length = matrix.shape
    out = np.empty_like(matrix)
    first = 0
    for size in (256, 128, 64):
        blocks = (length - first) // size
        span = slice(first, first + blocks * size)
        grids = matrix[:, span].reshape(count, blocks, size // 16, 16)
        mixed = sylvester(size // 16) @ grids @ sylvester(16)
        np.multiply(mixed.reshape(count, blocks * size), size**-0.5, out=out[:, span])
        first = span.stop
    return out


@cache
def sylvester(size: int) -> np.ndarray:
    index = np.arange(size)
    odd = np.bitwise_count(index[:, None] & index) % 2
    return np.asarray(np.where(odd, -1, 1), np.float32)
