"""A source's own matrix, not quantized. Only the reference backend runs it."""

import numpy as np

from hotcold.rows.base import Rows


class Plain(Rows):
    """`data` is the matrix itself, in any float type."""

    name = "plain"

    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__(matrix.shape[1], matrix)

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self.data if which is None else self.data[which], np.float32)
