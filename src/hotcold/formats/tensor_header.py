"""The header of a safetensors file, wherever that file lies.

The safetensors library opens only whole files on this machine. It also maps them for copying on
write, for which Windows wants as much memory or page file as the model is large.
"""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotcold.errors import ModelError

_PREFIX = 8  # bytes: the little-endian length of the JSON that follows
_MAX_HEADER = 100_000_000  # bytes: the format's own limit
_OPENING = 256  # bytes, which are enough to tell what else a file may be
_MOST_AXES, _LARGEST = 8, 1 << 48
_DTYPES: dict[str, type] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U64": np.uint64,
    "U32": np.uint32,
    "U16": np.uint16,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
_ML_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
# How files that are often mistaken for weights begin, in lower case.
_LOOKALIKES = {
    (b"<!doctype", b"<html", b"<head", b"<body"): "an HTML page, not weights: download it again",
    (b"version https://git-lfs",): "a Git LFS pointer, not weights: run `git lfs pull`",
    (b"gguf",): "a GGUF file under another name: give it the suffix .gguf",
    (b"pk\x03\x04",): "a zip archive or a PyTorch pickle, not a safetensors file",
}


class Entry(NamedTuple):
    start: int  # in the file
    end: int
    kind: str  # its type, as the format names it
    shape: tuple[int, ...]


class TensorHeader:
    """Making one checks that the tensors fill the rest of the file."""

    def __init__(self, where: object, size: int, read: Callable[[int, int], bytes]) -> None:
        """`where` begins any message. `read` gives the file's bytes between two offsets."""
        self._where, self._size = where, size
        opening = read(0, min(_OPENING, size))
        if cause := lookalike(opening):
            raise ModelError(f"{where} is {cause}")
        self.data_start = start = _PREFIX + int.from_bytes(opening[:_PREFIX], "little")
        if size >= _PREFIX and (start > _MAX_HEADER or opening[_PREFIX:][:1] not in b"{"):
            raise self._damaged("it has no header")
        if size < start:
            raise self._cut_short(f"over {start if size >= _PREFIX else _PREFIX:,}")
        text = read(_PREFIX, start)
        try:
            header = dict(json.loads(text.decode()))
            metadata = header.pop("__metadata__", None) or {}
            self.metadata: dict[str, str] = {key: str(value) for key, value in metadata.items()}
            self.entries = {name: self._entry(name, entry) for name, entry in header.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged("its header is not a list of tensors") from error
        self._check_places()

    def dtype(self, name: str) -> np.dtype:
        """Of a tensor, once its size is found to fit its shape."""
        start, end, kind, shape = self.entries[name]
        if not is_supported(kind):
            raise ModelError(f"{self._where}: {name!r} has the unsupported type {_shown(kind)}")
        dtype = np.dtype(_DTYPES.get(kind) or _ml_dtype(_ML_DTYPES[kind]))
        if math.prod(shape) * dtype.itemsize != end - start:
            raise self._damaged(f"the size of {name[:80]!r} does not fit its shape")
        return dtype

    def _entry(self, name: str, stored: dict[str, Any]) -> Entry:
        (start, end), shape = stored["data_offsets"], tuple(stored["shape"])
        if not (type(start) is type(end) is int and 0 <= start <= end < _LARGEST):
            raise ValueError("an impossible place")
        for length in shape:
            if type(length) is not int or not 0 <= length < _LARGEST or len(shape) > _MOST_AXES:
                raise self._damaged(f"{name[:80]!r} has an impossible shape")
        return Entry(self.data_start + start, self.data_start + end, str(stored["dtype"]), shape)

    def _check_places(self) -> None:
        end = self.data_start
        for entry in sorted(self.entries.values()):
            if entry.start != end:
                raise self._damaged("its tensors overlap or leave a gap")
            end = entry.end
        if self._size < end:
            raise self._cut_short(f"{end:,}")
        if self._size > end:
            raise self._damaged("it goes on after its last tensor")

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._where} is damaged or not a safetensors file ({cause})")

    def _cut_short(self, size: str) -> ModelError:
        return ModelError(
            f"{self._where} is cut short: it has {self._size:,} bytes and should have {size}"
        )


def is_supported(kind: str) -> bool:
    return kind in _DTYPES or kind in _ML_DTYPES


def bfloat16() -> type:
    return _ml_dtype("bfloat16")


def lookalike(opening: bytes) -> str | None:
    """What a file that begins so is, if it is of a kind that is often mistaken for weights."""
    opening = opening.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((cause for signs, cause in _LOOKALIKES.items() if opening.startswith(signs)), None)


def _shown(kind: str) -> str:
    return ascii(kind[:20]).strip("'")


def _ml_dtype(name: str) -> type:
    import ml_dtypes  # takes half a second, and packed files never need it

    kind: type = getattr(ml_dtypes, name)
    return kind
