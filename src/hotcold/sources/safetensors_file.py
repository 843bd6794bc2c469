"""A source's safetensors file, of which opening reads only the header.

The safetensors library opens only whole files on this machine, so the header is checked here.
"""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.tensorfile import MAX_HEADER, PREFIX, lookalike, numpy_type
from hotcold.sources.hub import File
from hotcold.sources.ranges import ByteFile, StoredArray, read_header

_OPENING = 256  # bytes, which are enough to tell what else a file may be
_MOST_AXES = 8


class _Entry(NamedTuple):
    start: int  # in the file
    end: int
    kind: str
    shape: tuple[int, ...]


class SafetensorsFile:
    def __init__(self, file: File) -> None:
        self.path = file
        read_header(file, self._read)
        self.names = tuple(self._entries)

    def array(self, name: str) -> StoredArray:
        start, end, kind, shape = self._entries[name]
        if (dtype := numpy_type(kind)) is None:
            raise ModelError(f"{self.path}: {name!r} has the unsupported type {kind[:20]!r}")
        if math.prod(shape) * np.dtype(dtype).itemsize != end - start:
            raise self._damaged(f"the size of {name!r} does not fit its shape")
        return StoredArray(self._file, start, np.dtype(dtype), shape)

    def _read(self, file: ByteFile) -> None:
        self._file, self.size = file, file.size
        opening = file.read(0, min(_OPENING, file.size)).tobytes()
        if cause := lookalike(opening):
            raise ModelError(f"{file} is {cause}")
        start = PREFIX + int.from_bytes(opening[:PREFIX], "little")
        if file.size >= PREFIX and (start > MAX_HEADER or opening[PREFIX:][:1] not in b"{"):
            raise self._damaged("it has no header")
        if file.size < start:
            raise self._cut_short(f"over {start if file.size >= PREFIX else PREFIX:,}")
        try:
            header = dict(json.loads(file.read(PREFIX, start).tobytes()))
            metadata = header.pop("__metadata__", None) or {}
            self.metadata = {key: str(value) for key, value in metadata.items()}
            self._entries = {name: _entry(entry, start) for name, entry in header.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged("its header cannot be read") from error
        end = start
        for entry in sorted(self._entries.values()):
            if entry.start != end:
                raise self._damaged("its tensors overlap or leave a gap")
            end = entry.end
        if file.size < end:
            raise self._cut_short(f"{end:,}")
        if file.size > end:
            raise self._damaged("it goes on after its last tensor")

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged or not a safetensors file ({cause})")

    def _cut_short(self, size: str) -> ModelError:
        return ModelError(
            f"{self.path} is cut short: it has {self.size:,} bytes and should have {size}"
        )


def _entry(stored: dict[str, Any], data_start: int) -> _Entry:
    (start, end), shape = stored["data_offsets"], tuple(stored["shape"])
    is_whole = all(type(number) is int and 0 <= number < 1 << 48 for number in (start, end, *shape))
    if not is_whole or end < start or len(shape) > _MOST_AXES:
        raise ValueError("an impossible place or shape")
    return _Entry(data_start + start, data_start + end, str(stored["dtype"]), shape)
