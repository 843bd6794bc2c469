"""A safetensors file, memory-mapped read-only.

The safetensors library validates the file. Its NumPy reader copies every tensor and has no
bfloat16 or FP8, so the views are made here.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hotcold.errors import ModelError
from hotcold.system.mapping import MappedFile, map_read_only

PREFIX = 8  # bytes: the little-endian length of the JSON header that follows
MAX_HEADER = 100_000_000  # bytes: the format's own limit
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


class TensorFile:
    """Named arrays that share the file's pages. The mapping lasts as long as any of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mapping = map_file(path)
        try:
            with safe_open(path, framework="numpy") as checked:
                self.metadata: dict[str, str] = checked.metadata() or {}
        except (SafetensorError, OSError) as error:
            cause = _diagnose(self.mapping) or f"damaged or not a safetensors file ({error!s:.300})"
            self.mapping.close()
            raise ModelError(f"{path} is {' '.join(cause.split())}") from error
        self.data_start = _data_start(self.mapping)
        try:
            self._entries = _entries(self.mapping)
            # The library also takes a list in place of an entry, and an object in place of a type.
            self.types: dict[str, str] = {n: e["dtype"].upper() for n, e in self._entries.items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise ModelError(f"{path} is damaged: its header is not a list of tensors") from error
        self.names = tuple(self._entries)

    def array(self, name: str) -> np.ndarray:
        """A read-only view of one tensor."""
        start, _ = self.span(name)
        return self.view(name, self.mapping, start)

    def span(self, name: str) -> tuple[int, int]:
        """Where in the file a tensor starts and ends."""
        if name not in self._entries:
            raise ModelError(f"{self.path} has no tensor {name!r}")
        start, end = self._entries[name]["data_offsets"]
        return self.data_start + start, self.data_start + end

    def view(self, name: str, data: MappedFile | memoryview, offset: int) -> np.ndarray:
        """Of a tensor whose bytes lie at `offset` in `data`."""
        entry = self._entries[name]
        kind = entry["dtype"]
        if (dtype := numpy_type(kind)) is None:
            raise ModelError(f"{self.path}: {name!r} has the unsupported type {kind}")
        flat: np.ndarray = np.frombuffer(data, dtype, math.prod(entry["shape"]), offset)
        try:
            return flat.reshape(entry["shape"])
        except ValueError as error:  # too many dimensions, or a huge one beside an empty one
            raise ModelError(f"{self.path}: {name!r} has an impossible shape") from error


def numpy_type(kind: str) -> type | None:
    """Of a type as the format names it. None if it cannot be read."""
    return _ml_dtype(_ML_DTYPES[kind]) if kind in _ML_DTYPES else _DTYPES.get(kind)


def bfloat16() -> type:
    return _ml_dtype("bfloat16")


def _ml_dtype(name: str) -> type:
    import ml_dtypes  # takes half a second, and packed files never need it

    kind: type = getattr(ml_dtypes, name)
    return kind


def map_file(path: Path) -> MappedFile:
    """A whole file of weights, read-only."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise ModelError(f"{path} is not a regular file")
        with path.open("rb") as file:
            if not file.read(1):
                raise ModelError(f"{path} is empty")
            return map_read_only(file)
    except FileNotFoundError as error:
        raise ModelError(f"{path} does not exist") from error
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error


def _data_start(data: MappedFile) -> int:
    return PREFIX + int.from_bytes(data[:PREFIX], "little")


def _entries(data: MappedFile) -> dict[str, Any]:
    header = json.loads(data[PREFIX : _data_start(data)])
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def lookalike(opening: bytes) -> str | None:
    """What a file that begins so is, if it is of a kind that is often mistaken for weights."""
    opening = opening.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((cause for signs, cause in _LOOKALIKES.items() if opening.startswith(signs)), None)


def _diagnose(data: MappedFile) -> str | None:
    """What a rejected file is, where that can be put more plainly than the library puts it."""
    if cause := lookalike(data[:256]):
        return cause
    size, start = len(data), _data_start(data)
    if size >= PREFIX and (start > MAX_HEADER or data[PREFIX : PREFIX + 1] not in b"{"):
        return None
    if size < start:
        least = start if size >= PREFIX else PREFIX
        return f"cut short: it has {size:,} bytes and should have over {least:,}"
    try:
        end = start + max(entry["data_offsets"][1] for entry in _entries(data).values())
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return f"cut short: it has {size:,} bytes and should have {end:,}" if size < end else None
