"""The checksums that `TensorWriter` stores, and how a file is checked against them.

A file's last 8 bytes always cover its header. In a file without units they cover all its data too.
In one with units they cover a table, which has a checksum for each unit: a tensor, or one row of a
stacked tensor. A unit can then be checked without reading the others.
"""

import json
import mmap
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import xxhash

from hotcold.errors import ModelError
from hotcold.formats.tensorfile import TensorFile

SIZE = 8  # bytes of one checksum
LAST, TABLE = "checksum", "unit_checksums"  # the names of a file's last two tensors
STACKED = "stacked"  # a key of the metadata: a JSON list of the tensors whose rows are units


def checksum(array: np.ndarray) -> bytes:
    return xxhash.xxh3_64_digest(array.data)


def verify(file: TensorFile) -> None:
    """Reads the whole file, which also maps its pages before the first token needs them."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        with suppress(OSError):  # only a hint, and not every kernel takes it
            file.mapping.madvise(advice)
    data, has_units = memoryview(file.mapping), TABLE in file.names
    digest = xxhash.xxh3_64(file.array(TABLE).data if has_units else data[file.data_start : -SIZE])
    digest.update(data[: file.data_start])
    if digest.digest() != data[-SIZE:]:
        raise _damaged(file, "its checksum")
    if has_units:
        table = file.array(TABLE).tobytes()
        for index, (name, unit) in enumerate(_units(file)):
            if checksum(unit) != table[index * SIZE : (index + 1) * SIZE]:
                raise _damaged(file, f"the checksum of {name[:80]!r}")


def _units(file: TensorFile) -> Iterator[tuple[str, np.ndarray]]:
    """In the order of the header, which is that of the table."""
    stacked = json.loads(file.metadata[STACKED])
    for name in file.names:
        if name in stacked:
            for index, row in enumerate(file.array(name)):
                yield f"{name}[{index}]", row
        elif name not in (LAST, TABLE):
            yield name, file.array(name)


def _damaged(file: TensorFile, what: str) -> ModelError:
    return ModelError(f"{file.path} is damaged ({what} is wrong): prepare it again")
