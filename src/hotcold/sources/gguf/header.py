"""A GGUF file's header.

The gguf package's reader refuses PowerInfer's magic, makes arrays for every token of a vocabulary,
and follows a damaged count without end. So the header is read here, and only tensors go to it.
"""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hotcold.errors import ModelError
from hotcold.formats.tensorfile import lookalike, map_file
from hotcold.system.mapping import MappedFile

MAGICS = (b"GGUF", b"PWRI")
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
# Far above any real file's, and small enough that a wrong number costs little time or memory.
_MOST_BYTES, _MOST_ENTRIES, _MOST_ITEMS = 1 << 27, 1 << 16, 1 << 21
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Entry(NamedTuple):
    shape: tuple[int, ...]  # rows first, as in NumPy
    kind: int
    offset: int  # from the start of the data


class _CutShort(ModelError):
    pass


class _Reader:
    """Reads from the start of `mapping`, which need not hold the whole file."""

    def __init__(self, path: Path | str, mapping: MappedFile | bytes) -> None:
        self.path, self.mapping, self.magic = path, mapping, mapping[:4]
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        self._at = len(self.magic)

    def _read(self) -> None:
        path = self.path
        if self.magic in _OLDER_MAGICS:
            raise ModelError(f"{path} is in GGML, the format before GGUF: get a newer file")
        if self.magic not in MAGICS:
            raise ModelError(f"{path} is {lookalike(self.mapping[:256]) or 'not a GGUF file'}")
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
        if self._at > len(self.mapping):
            size = len(self.mapping)
            raise _CutShort(f"{self.path} is cut short within its header, at {size:,} bytes")
        return self.mapping[start : self._at]

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}")


class Header(_Reader):
    """Metadata as plain Python values, and where each tensor lies in `mapping`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, map_file(path))
        self._read()
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment % 8:
            raise self._damaged("its alignment is not a multiple of 8")
        if any(entry.offset % alignment for entry in self.entries.values()):
            raise self._damaged("a tensor is not aligned")
        self.data_start = self._at + -self._at % alignment


class PartialHeader(_Reader):
    """The keys and tensors that lie whole in a file's first bytes."""

    def __init__(self, where: str, start: bytes) -> None:
        super().__init__(where, start)
        self.is_whole = False
        if self.magic in (*MAGICS, *_OLDER_MAGICS):  # opening says what any other file is
            with suppress(_CutShort):
                self._read()
                self.is_whole = True
