"""Writes a safetensors file a tensor at a time, aligned and with checksums."""

import json
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
import xxhash

from hotcold.formats import checksums

PAGE = 4096  # bytes: large tensors start on a page, so that no short row straddles two
LINE = 64  # the others start on a cache line
_DTYPES = {"float32": "F32", "int32": "I32", "uint8": "U8"}
_MOVED = 16 << 20  # bytes at a time


class TensorWriter:
    """The header comes first in the file but is known last, so `header_room` is left for it. If
    that proves too little the data is moved, for which the file must also be readable."""

    def __init__(self, file: BinaryIO, header_room: int, units: bool = False) -> None:
        """With `units`, each tensor gets a checksum of its own."""
        self._file, self._units = file, units
        self._start = header_room + -header_room % PAGE
        self._size = 0  # of the data so far
        self._entries: dict[str, object] = {}
        self._stacked: list[str] = []
        self._table = bytearray()
        self._hash = xxhash.xxh3_64()  # for the file's last checksum
        file.seek(self._start)

    def add(self, name: str, array: np.ndarray) -> None:
        self._align(PAGE if array.nbytes >= 16 * PAGE else LINE)
        self._list(name, array.dtype, array.shape)
        self._write(np.ascontiguousarray(array))

    def add_stacked(self, name: str, rows: Iterable[np.ndarray]) -> None:
        """One uint8 tensor whose rows come one at a time, and are each a unit. They have one size,
        of whole pages, so that any of them can be fetched with one aligned read."""
        self._align(PAGE)
        sizes = []
        for row in rows:
            self._write(row)
            sizes.append(row.nbytes)
        if len(set(sizes)) != 1 or sizes[0] % PAGE:
            raise ValueError(f"the rows of {name} are not all the same number of pages")
        self._list(name, np.dtype(np.uint8), (len(sizes), sizes[0]))
        self._stacked.append(name)

    def finish(self, metadata: dict[str, str]) -> None:
        if self._units:
            metadata = metadata | {checksums.STACKED: json.dumps(self._stacked)}
            self._list(checksums.TABLE, np.dtype(np.uint8), [len(self._table)])
            self._hash.update(self._table)
            self._file.write(self._table)
        self._list(checksums.LAST, np.dtype(np.uint8), [checksums.SIZE])
        text = json.dumps({"__metadata__": metadata, **self._entries}, separators=(",", ":"))
        if (needed := 8 + len(text)) > self._start:
            self._move_data(needed + -needed % PAGE)
        room = self._start - 8
        header = room.to_bytes(8, "little") + text.encode().ljust(room)
        self._hash.update(header)
        self._file.write(self._hash.digest())
        self._file.seek(0)
        self._file.write(header)

    def _align(self, multiple: int) -> None:
        if gap := -self._size % multiple:  # the format allows no holes
            self._list(f"pad.{self._size}", np.dtype(np.uint8), [gap])
            self._write(np.zeros(gap, np.uint8))

    def _write(self, unit: np.ndarray) -> None:
        if self._units:
            self._table += xxhash.xxh3_64_digest(unit.data)
        else:
            self._hash.update(unit.data)
        self._file.write(unit.data)

    def _list(self, name: str, dtype: np.dtype, shape: Sequence[int]) -> None:
        end = self._size + dtype.itemsize * int(np.prod(shape))
        kind, offsets = _DTYPES[dtype.name], [self._size, end]
        self._entries[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
        self._size = end

    def _move_data(self, start: int) -> None:
        """From the end backwards, so that nothing is overwritten before it is read."""
        written = self._file.tell() - self._start
        for first in reversed(range(0, written, _MOVED)):
            self._file.seek(self._start + first)
            piece = self._file.read(min(_MOVED, written - first))
            self._file.seek(start + first)
            self._file.write(piece)
        self._start = start
        self._file.seek(start + written)
