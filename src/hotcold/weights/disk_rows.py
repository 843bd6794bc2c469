"""A layer's table that stays on disk. A token reads its own row."""

from dataclasses import dataclass, field

import numpy as np

from hotcold.rows.base import Rows
from hotcold.weights.reader import Reader


@dataclass(frozen=True, eq=False, kw_only=True)
class DiskRows(Rows):
    mapped: Rows  # views of the file, whose bits are never read
    prefix: str  # of its tensors' names
    reader: Reader = field(repr=False)

    @classmethod
    def of(cls, rows: Rows, prefix: str, reader: Reader) -> "DiskRows":
        return cls(rows.length, rows.data, mapped=rows, prefix=prefix, reader=reader)

    @property
    def count(self) -> int:
        return self.mapped.count

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        distinct, places = np.unique(
            np.arange(self.count) if which is None else which, return_inverse=True
        )
        return self.mapped.take(distinct, self._read).decode(places)

    def _read(self, tensor: str, which: np.ndarray) -> np.ndarray:
        return self.reader.rows(f"{self.prefix}.{tensor}", which)
