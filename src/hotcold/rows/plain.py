"""A source's own matrix, not quantized, and what threads can compute of one in blocks.

The blocks follow from the matrix alone, so no result depends on the number of threads.
"""

import numpy as np

from hotcold.rows.base import Rows
from hotcold.system.workers import for_each, in_threads

_BLOCK = 1 << 20  # elements that a thread takes at a time
_LEAST_OF_PRODUCT = (
    256  # rows or columns of a block, for each of which BLAS copies the other factor
)
_SQUARES = 1e-25, 1e37  # the sums that float32 surely got right


class Plain(Rows):
    """`data` is the matrix itself, in any float type."""

    name = "plain"

    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__(matrix.shape[1], matrix)

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self.data if which is None else self.data[which], np.float32)

    def axpy(self, x: np.ndarray, coarse: np.ndarray | None = None) -> np.ndarray:
        return product(x, self.decode())

    def dot(self, x: np.ndarray) -> np.ndarray:
        return product(x, self.decode().T)


def blocks(count: int, length: int, least: int = 1) -> list[slice]:
    """Of `count` rows or columns, which each have `length` elements."""
    step = max(least, _BLOCK // max(length, 1))
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`."""
    out = np.empty((len(a), b.shape[1]), np.result_type(a, b))
    if len(a) > b.shape[1]:
        rows = blocks(len(a), len(b), _LEAST_OF_PRODUCT)
        for_each(lambda part: np.matmul(a[part], b, out=out[part]), rows)
    else:
        columns = blocks(b.shape[1], len(b), _LEAST_OF_PRODUCT)
        for_each(lambda part: np.matmul(a, b[:, part], out=out[:, part]), columns)
    return out


def column_squares(matrix: np.ndarray) -> np.ndarray:
    """Each column's sum of squares, in float64. The matrix may be one that gives only slices."""
    count, length = matrix.shape
    if isinstance(matrix, np.ndarray) and matrix.flags.f_contiguous:
        parts = in_threads(lambda part: _squares(matrix[:, part]), blocks(length, count))
        return np.concatenate(list(parts))
    parts = in_threads(lambda part: _squares(matrix[part]), blocks(count, length))
    return sum(parts, np.zeros(length))


def _squares(block: np.ndarray) -> np.ndarray:
    block = np.asarray(block, np.float32)
    squares = np.einsum("rc,rc->c", block, block).astype(float)
    if not _SQUARES[0] < squares.max() < _SQUARES[1]:
        squares = np.einsum("rc,rc->c", block, block, dtype=float)
    return np.asarray(squares)
