"""Writes a safetensors file a tensor at a time, aligned and with checksums."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any, BinaryIO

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
        self._entries: dict[str, dict[str, Any]] = {}
        self._stacked: list[str] = []
        self._reserved: list[str] = []  # whose checksums are known only at the end
        self._filled: list[tuple[int, int, str]] = []  # their parts' places and checksums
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

    def reserve(self, name: str, dtype: np.dtype, shape: Sequence[int]) -> None:
        """Room for a tensor that `fill` writes in parts. Only for a file with units."""
        self._align(PAGE if dtype.itemsize * math.prod(shape) >= 16 * PAGE else LINE)
        self._list(name, dtype, shape)
        self._reserved.append(name)
        self._table += bytes(checksums.SIZE)
        self._file.seek(self._start + self._size)

    def fill(self, name: str, row: int, rows: np.ndarray) -> None:
        """Of a reserved tensor, from this index of its first axis on."""
        first = self._entries[name]["data_offsets"][0] + row * (rows.nbytes // len(rows))
        self._file.seek(self._start + first)
        self._file.write(data := np.ascontiguousarray(rows).data)
        self._filled.append((first, first + rows.nbytes, xxhash.xxh3_64_hexdigest(data)))
        self._file.seek(self._start + self._size)

    def saved(self) -> list[Any]:
        """For `restore`, in what JSON can hold. Only for a file with units."""
        lists = self._stacked, self._reserved, self._filled
        return [self._size, self._entries, *lists, self._table.hex()]

    def restore(self, saved: list[Any]) -> bool:
        """Goes on from an earlier writer of this file, and drops what it wrote after that. Returns
        False, and changes nothing, if the file no longer has what it had written."""
        size, entries, stacked, reserved, filled, table = saved
        earlier = copy(self)
        earlier._entries, earlier._stacked, table = entries, stacked, bytearray.fromhex(table)
        places = (each[1:] for each in earlier._places() if each[0] not in reserved)
        written = [*filled, *((first, end, table[place].hex()) for place, first, end in places)]
        if any(self._checksum(first, end).hex() != checksum for first, end, checksum in written):
            self._file.seek(self._start + self._size)
            return False
        self._size, self._entries, self._stacked = size, entries, stacked
        self._reserved, self._filled, self._table = reserved, filled, table
        # It must not grow over what is only reserved, since its size counts as work that is done.
        self._file.truncate(min(self._file.seek(0, os.SEEK_END), self._start + size))
        self._file.seek(self._start + size)
        return True

    def finish(self, metadata: dict[str, str]) -> None:
        if self._units:
            for name, place, first, end in self._places():
                if name in self._reserved:
                    self._table[place] = self._checksum(first, end)
            self._file.seek(self._start + self._size)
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

    def _places(self) -> Iterator[tuple[str, slice, int, int]]:
        """For each unit, its tensor, its place in the table, and where it lies in the data."""
        place = 0
        for name, entry in self._entries.items():
            (first, end), count = entry["data_offsets"], 1
            if name in self._stacked:
                count = entry["shape"][0]
            size = (end - first) // count
            for start in (first + row * size for row in range(count)):
                yield name, slice(place, place := place + checksums.SIZE), start, start + size

    def _checksum(self, first: int, end: int) -> bytes:
        digest = xxhash.xxh3_64()
        self._file.seek(self._start + first)
        for at in range(first, end, _MOVED):
            digest.update(self._file.read(min(_MOVED, end - at)))
        return digest.digest()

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
