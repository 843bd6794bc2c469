"""Tables that stay on disk. A token reads its own rows."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hotcold.formats.packed import PackedFile
from hotcold.rows.base import Rows
from hotcold.weights.disk import Disk
from hotcold.weights.reader import Reader, read_rows


def with_ngrams_on_disk(packed: PackedFile) -> PackedFile:
    """Even of a model that is mapped, where each row would leave a page or more in the page cache.
    They have I/O threads of their own, so that no row waits for an expert."""
    if not packed.ngram_tensors:
        return packed
    return packed.with_ngrams_from(partial(read_rows, Disk(packed.path), packed.file))


@dataclass(frozen=True, eq=False, kw_only=True)
class DiskRows(Rows):
    """A layer's own embedding, which RAM has no room for."""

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
