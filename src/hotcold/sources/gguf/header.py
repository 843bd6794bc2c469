"""A GGUF file's header.

The gguf package's reader refuses PowerInfer's magic, makes arrays for every token of a vocabulary,
and follows a damaged count without end. So the header is read here, and only tensors go to it.
"""

import struct
from typing import Any, NamedTuple

from hotcold.errors import ModelError
from hotcold.formats.tensor_header import lookalike
from hotcold.sources.hub import File
from hotcold.sources.ranges import ByteFile, read_header

MAGICS = (b"GGUF", b"PWRI")
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
# Far above any real file's, and small enough that a wrong number costs little time or memory.
_MOST_BYTES, _MOST_ENTRIES, _MOST_ITEMS = 1 << 27, 1 << 16, 1 << 21
# A header does not give its length, so it is read in steps of a quarter of what has been read.
_LEAST_STEP = 1 << 12
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Entry(NamedTuple):
    shape: tuple[int, ...]  # rows first, as in NumPy
    kind: int
    offset: int  # from the start of the data


class Header:
    """Metadata as plain Python values, and where each tensor lies in `file`."""

    def __init__(self, path: File) -> None:
        self.path = path
        read_header(path, self._read)
        del self._start

    def _read(self, file: ByteFile) -> None:
        path, self.file = self.path, file
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        self._start = file.read(0, min(_LEAST_STEP, file.size)).tobytes()
        self.magic, self._at = self._start[:4], 4
        if self.magic in _OLDER_MAGICS:
            raise ModelError(f"{path} is in GGML, the format before GGUF: get a newer file")
        if self.magic not in MAGICS:
            raise ModelError(f"{path} is {lookalike(self._start[:256]) or 'not a GGUF file'}")
        if (version := self._number("I")) not in (2, 3):
            found = "is big-endian" if version >> 24 in (2, 3) else f"has GGUF version {version}"
            raise ModelError(f"{path} {found}: only little-endian versions 2 and 3 are supported")
        tensors, keys = self._count(_MOST_ENTRIES), self._count(_MOST_ENTRIES)
        for _ in range(keys):
            key = self._new_name(self.metadata)
            self.metadata[key] = self._value(self._number("I"))
        for _ in range(tensors):
            name = self._new_name(self.entries)
            shape = self._numbers("Q", self._count(4, "I"))[::-1]
            self.entries[name] = Entry(shape, self._number("I"), self._number("Q"))
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment % 8:
            raise self._damaged("its alignment is not a multiple of 8")
        if any(entry.offset % alignment for entry in self.entries.values()):
            raise self._damaged("a tensor is not aligned")
        self.data_start = self._at + -self._at % alignment

    def _value(self, kind: int) -> Any:
        count = None
        if kind == _ARRAY:
            kind, count = self._number("I"), self._count(_MOST_ITEMS)
        if kind == _STRING:
            return self._string() if count is None else [self._string() for _ in range(count)]
        if kind not in _SCALARS:
            raise self._damaged(f"a value has the unknown type {kind}")
        code = _SCALARS[kind]
        return self._number(code) if count is None else list(self._numbers(code, count))

    def _new_name(self, taken: dict[str, Any]) -> str:
        name = self._string()
        if name in taken or not name.isprintable() or not 0 < len(name) < 256:
            raise self._damaged(f"the name {name[:40]!r} is repeated or is no name")
        return name

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _count(self, most: int, code: str = "Q") -> int:
        count: int = self._number(code)
        if count > most:
            raise self._damaged(f"it has a count of {count:,} where at most {most:,} can be")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > _MOST_BYTES:
            raise self._damaged("its header is impossibly long")
        if self._at > (read := len(self._start)):
            if self._at > (size := self.file.size):
                raise ModelError(f"{self.path} is cut short within its header, at {size:,} bytes")
            end = min(self._at + max(_LEAST_STEP, read // 4), size)
            self._start += self.file.read(read, end).tobytes()
        return self._start[start : self._at]

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}")
