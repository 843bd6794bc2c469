"""Rows of 8-bit integers, each followed by its scale. Only latent attention's kernel reads them."""

import numpy as np

from hotcold.rows.base import Rows, Shapes
from hotcold.rows.packing import pad

_SCALE = 4  # bytes, of a float32


class Q8Row(Rows):
    name = "q8_row"
    multiple = 8

    @classmethod
    def encode(cls, matrix: np.ndarray) -> "Q8Row":
        values = pad(matrix, cls.multiple, np.float32)
        scales = np.maximum(np.abs(values).max(axis=1, keepdims=True), np.float32(1e-30)) / 127
        codes = np.rint(values / scales).astype(np.int8)
        return cls(matrix.shape[1], np.hstack([codes.view(np.uint8), scales.view(np.uint8)]))

    @classmethod
    def shapes(cls, count: int, length: int) -> Shapes:
        return {"rows": (count, cls.padded(length) + _SCALE)}

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        data = self.data if which is None else self.data[which]
        scales = data[:, -_SCALE:].copy().view(np.float32)
        return np.asarray(data[:, : self.length].view(np.int8) * scales)
