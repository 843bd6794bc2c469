"""An embedding that stays on disk, as Gemma 4's per-layer ones can. A token reads its own row."""

from dataclasses import dataclass, field, replace

import numpy as np

from hotcold.formats.rows import Rows
from hotcold.weights.reader import Reader

PLANES = ("rows", "thin6", "thin5")  # the tensors of a matrix that hold its rows' bits


@dataclass(frozen=True, eq=False, kw_only=True)
class DiskRows(Rows):
    """Its planes are views of the mapped file, which give their shapes and are never read."""

    name: str  # of the matrix, in the file
    reader: Reader = field(repr=False)

    @classmethod
    def of(cls, rows: Rows, name: str, reader: Reader) -> "DiskRows":
        return cls(**vars(rows), name=name, reader=reader)

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        distinct, places = np.unique(
            np.arange(self.count) if which is None else which, return_inverse=True
        )
        return self.take(distinct).decode(places)

    def take(self, which: np.ndarray) -> Rows:
        if self.format != "rotated":
            return Rows(self.format, self.length, self._read("rows", which))
        low8, low6, low5 = (places for *_, places in self._low_planes(which))
        data = self._read("rows", np.concatenate([which, self.count + low8]))
        taken = Rows(self.format, self.length, data, self.scales[which], self.columns)
        if len(low6):
            taken = replace(taken, thin6=self._read("thin6", low6))
        if len(low5):
            taken = replace(taken, thin5=self._read("thin5", low5))
        return taken

    def _read(self, plane: str, which: np.ndarray) -> np.ndarray:
        return self.reader.rows(f"{self.name}.{plane}", which)
