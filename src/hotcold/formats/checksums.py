"""The checksums that `TensorWriter` stores, and how a file is checked against them.

A file's last 8 bytes always cover its header. In a file without units they cover all its data too.
In one with units they cover a table, which has a checksum for each unit: a tensor, or one row of a
stacked tensor. A unit can then be checked without reading the others.
"""

import json
from collections.abc import Iterable
from contextlib import suppress

import xxhash

from hotcold.errors import ModelError
from hotcold.formats.tensorfile import TensorFile
from hotcold.system.mapping import prefer_huge_pages, prefetch
from hotcold.system.workers import for_each, working_on

SIZE = 8  # bytes of one checksum
LAST, TABLE = "checksum", "unit_checksums"  # the names of a file's last two tensors
STACKED = "stacked"  # a key of the metadata: a JSON list of the tensors whose rows are units
# Ends the name of a tensor whose rows also have checksums inside them, and are checked when read.
BY_ROW = ".checked_rows"
# A file of so many bytes is checked on several threads: one alone leaves a cold disk mostly idle.
_LARGE, _THREADS = 1 << 28, 4


class Checksums:
    """Those of one file. Where it has units, making this checks its header and their table."""

    def __init__(self, file: TensorFile) -> None:
        self._file, self.by_unit = file, TABLE in file.names
        self._header, self._last = file.mapping[: file.data_start], file.mapping[-SIZE:]
        self._firsts: dict[str, int] = {}  # each tensor's first place in the table
        self._sound: set[int] = set()  # the places of the units that have been checked
        if not self.by_unit:
            return
        self._table = file.array(TABLE).tobytes()
        self._check_last(xxhash.xxh3_64(self._table))
        self._stacked, place = _stacked(file), 0
        for name in file.names:  # the table is in the order of the header
            if name not in (LAST, TABLE):
                self._firsts[name] = place
                place += len(file.array(name)) if name in self._stacked else 1
        if len(self._table) != place * SIZE:
            raise _damaged(file, "the number of its checksums")

    def check(self, name: str, pieces: Iterable[memoryview], row: int = 0) -> None:
        """Checks a tensor, or a row of a stacked one, the first time that it is given."""
        if not self.by_unit or (place := self._firsts[name] + row) in self._sound:
            return
        digest = xxhash.xxh3_64()
        for piece in pieces:
            digest.update(piece)
        if digest.digest() != self._table[place * SIZE : (place + 1) * SIZE]:
            shown = f"{name}[{row}]" if name in self._stacked else name
            raise _damaged(self._file, f"the checksum of {shown[:80]!r}")
        self._sound.add(place)

    def check_units(self) -> None:
        def check_tensor(name: str) -> None:
            array = self._file.array(name)
            for row, unit in enumerate(array if name in self._stacked else [array]):
                prefetch(unit.data)
                self.check(name, [unit.data], row)

        names = [name for name in self._firsts if not name.endswith(BY_ROW)]
        with working_on(_THREADS if len(self._file.mapping) > _LARGE else 1):
            for_each(check_tensor, sorted(names, key=lambda name: -self._file.array(name).nbytes))

    def check_whole(self, pieces: Iterable[memoryview]) -> None:
        """For a file without units. `pieces` are all its bytes, in order."""
        digest, offset = xxhash.xxh3_64(), 0
        start, end = self._file.data_start, len(self._file.mapping) - SIZE
        for piece in pieces:
            digest.update(piece[max(0, start - offset) : max(0, end - offset)])
            offset += len(piece)
        self._check_last(digest)

    def _check_last(self, digest: xxhash.xxh3_64) -> None:
        digest.update(self._header)
        if digest.digest() != self._last:
            raise _damaged(self._file, "its checksum")


def verify(file: TensorFile) -> None:
    """Reads the whole file, which also maps its pages before the first token needs them. It
    passes over the tensors that are checked by the row."""
    prefer_huge_pages(file.mapping)
    checksums = Checksums(file)
    if checksums.by_unit:
        checksums.check_units()
    else:
        prefetch(whole := memoryview(file.mapping))
        checksums.check_whole([whole])


def _stacked(file: TensorFile) -> set[str]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        names = set(json.loads(file.metadata[STACKED]))
        if all(name in file.types and file.array(name).ndim == 2 for name in names):
            return names
    raise _damaged(file, "its list of stacked tensors")


def _damaged(file: TensorFile, what: str) -> ModelError:
    return ModelError(f"{file.path} is damaged ({what} is wrong): prepare it again")
