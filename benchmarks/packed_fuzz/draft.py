"""A packed file taken apart, so that any of it can be changed, and put together with checksums."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from hotcold.formats.checksums import LAST, STACKED, TABLE
from hotcold.formats.tensor_writer import LINE, PAGE

_TYPES = {"U8": "u1", "I8": "i1", "F16": "f2", "I32": "i4", "F32": "f4", "I64": "i8", "F64": "f8"}
_NAMES = {np.dtype(code): name for name, code in _TYPES.items()}
_JSON = ("manifest", "rows", "predictors", "experts", STACKED)


@dataclass
class Draft:
    metadata: dict[str, Any]  # with its JSON parsed
    tensors: dict[str, np.ndarray]  # without padding and checksums
    shifted: tuple[str, int] = ("", 0)  # a tensor, and the bytes by which it starts too late
    edit_header: Callable[[dict], object] = lambda header: None  # once the tensors are laid out

    @classmethod
    def of(cls, data: bytes) -> "Draft":
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start].rstrip())
        metadata = header.pop("__metadata__")
        tensors = {}
        for name, entry in header.items():
            first, end = (start + offset for offset in entry["data_offsets"])
            if name not in (LAST, TABLE) and not name.startswith("pad."):
                flat = np.frombuffer(data[first:end], _TYPES[entry["dtype"]])
                tensors[name] = flat.reshape(entry["shape"]).copy()
        return cls({k: json.loads(v) if k in _JSON else v for k, v in metadata.items()}, tensors)

    @property
    def manifest(self) -> dict[str, Any]:
        return self.metadata["manifest"]

    def text(self, name: str) -> str:
        return self.tensors[f"tokenizer/{name}"].tobytes().decode()

    def set_text(self, name: str, text: str) -> None:
        self.tensors[f"tokenizer/{name}"] = np.frombuffer(text.encode(), np.uint8).copy()

    def to_bytes(self) -> bytes:
        stacked = set()
        with suppress(TypeError):
            stacked = set(self.metadata.get(STACKED))
        entries, data, table = {}, bytearray(), bytearray()

        def add(name: str, array: np.ndarray) -> None:
            offsets = [len(data), len(data) + array.nbytes]
            shape, kind = list(array.shape), _NAMES[array.dtype]
            entries[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
            data.extend(array.tobytes())
            for unit in array[:PAGE] if name in stacked and array.ndim else [array]:
                table.extend(xxhash.xxh3_64_digest(unit.tobytes()))

        for name, array in self.tensors.items():
            late = self.shifted[1] if name == self.shifted[0] else 0
            if gap := -len(data) % (PAGE if name in stacked else LINE) + late:
                add(f"pad.{len(data)}", np.zeros(gap, np.uint8))
            add(name, array)
        by_unit = STACKED in self.metadata  # as in all but version 1
        covered = bytes(table if by_unit else data)
        if by_unit:
            add(TABLE, np.frombuffer(covered, np.uint8))
        add(LAST, np.zeros(8, np.uint8))
        metadata = {k: json.dumps(v) if k in _JSON else v for k, v in self.metadata.items()}
        header = {"__metadata__": metadata, **entries}
        self.edit_header(header)
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % PAGE)
        opening = len(text).to_bytes(8, "little") + text
        return opening + data[:-8] + xxhash.xxh3_64_digest(covered + opening)
