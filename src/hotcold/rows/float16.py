"""Rows of 16-bit floats."""

import numpy as np

from hotcold.rows.base import Rows, Shapes
from hotcold.rows.packing import pad


class Float16(Rows):
    name = "f16"
    cpu_operators = ("axpy", "dot")
    gpu_kernel = 0

    @classmethod
    def encode(cls, matrix: np.ndarray) -> "Float16":
        return cls(matrix.shape[1], pad(matrix, cls.multiple, np.float16).view(np.uint8))

    @classmethod
    def shapes(cls, count: int, length: int) -> Shapes:
        return {"rows": (count, 2 * cls.padded(length))}

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        data = self.data if which is None else self.data[which]
        return data.view(np.float16)[:, : self.length].astype(np.float32, order="C")
