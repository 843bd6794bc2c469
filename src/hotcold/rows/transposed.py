"""What the transposed forms of block formats share."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from hotcold.rows.base import GROUP, Piece, ReadPiece, Rows, Shapes
from hotcold.rows.float16 import Float16
from hotcold.rows.packing import unpack


class TransposedBlocks(Rows):
    """Rows of 4-bit codes. In each column, a group of rows has one scale. The scales follow all
    the rows in `data`."""

    cpu_operators = ("axpy",)
    published = True
    separable = False
    multiple = 64
    scale_rows: ClassVar[int]  # the room that a group's scales take

    @abstractmethod
    def _values(self, codes: np.ndarray) -> np.ndarray:
        """Float32, in units of the scales."""

    @abstractmethod
    def _scales(self, stored: np.ndarray) -> np.ndarray:
        """Float32 (groups, padded length), from (groups, bytes)."""

    @classmethod
    def shapes(cls, count: int, length: int) -> Shapes:
        return {"rows": (count // GROUP * (GROUP + cls.scale_rows), cls.padded(length) // 2)}

    @property
    def count(self) -> int:
        return len(self.data) // (GROUP + self.scale_rows) * GROUP

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        which = np.arange(self.count) if which is None else which
        scales = self._scales(self.data[self.count :].reshape(self.count // GROUP, -1))
        values = self._values(unpack(self.data[which], 32))
        values *= scales[which // GROUP]
        return np.ascontiguousarray(values[:, : self.length])

    def pieces(self, which: np.ndarray) -> list[Piece]:
        """`which` must be a run of whole groups."""
        groups = np.array([which[0] // GROUP, which[-1] // GROUP + 1])
        return [("rows", which), ("rows", np.arange(*(self.count + self.scale_rows * groups)))]

    def take(self, which: np.ndarray, read: ReadPiece | None = None) -> Rows:
        """Rows share their scales, so a choice of them is held in floats."""
        return Float16.encode(self.decode(which))

    def taken_bytes(self) -> np.ndarray:
        return Float16.blank(self.count, self.length).taken_bytes()
