"""A safetensors file that is written a tensor at a time, appears whole or not at all, and
carries a checksum."""

import json
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from hotcold.errors import ModelError, StorageError
from hotcold.formats.tensorfile import TensorFile

_DTYPES = {"float32": "F32", "int32": "I32", "uint8": "U8"}
_LINE = 64  # bytes: tensors start on a cache line
_PAGE = 4096  # large ones start on a page, so that no short row straddles two
_CHECKSUM = 8  # bytes, at the end of the file
_LOCK, _PARTIAL = ".hotcold-lock", ".hotcold-partial"  # no other program's files end so


class TensorWriter:
    """The header comes first in the file but is known last, so `header_room` is left for it."""

    def __init__(self, file: BinaryIO, header_room: int) -> None:
        self._file = file
        self._start = header_room + -header_room % _PAGE
        self._size = 0
        self._entries: dict[str, object] = {}
        self._hash = xxhash.xxh3_64()
        file.seek(self._start)

    def add(self, name: str, array: np.ndarray) -> None:
        if gap := -self._size % (_PAGE if array.nbytes >= 16 * _PAGE else _LINE):
            self._append(f"pad.{self._size}", np.zeros(gap, np.uint8))  # the format allows no holes
        self._append(name, np.ascontiguousarray(array))

    def finish(self, metadata: dict[str, str]) -> None:
        self._list("checksum", np.empty(_CHECKSUM, np.uint8))
        room = self._start - 8
        text = json.dumps({"__metadata__": metadata, **self._entries}, separators=(",", ":"))
        if len(text) > room:
            raise RuntimeError(f"a header of {len(text)} bytes does not fit in {room}")
        header = room.to_bytes(8, "little") + text.encode().ljust(room)
        self._hash.update(header)
        self._file.write(self._hash.digest())
        self._file.seek(0)
        self._file.write(header)

    def _append(self, name: str, array: np.ndarray) -> None:
        self._list(name, array)
        self._hash.update(array.data)
        self._file.write(array.data)

    def _list(self, name: str, array: np.ndarray) -> None:
        offsets = [self._size, self._size + array.nbytes]
        dtype = _DTYPES[array.dtype.name]
        self._entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        self._size += array.nbytes


def verify(file: TensorFile) -> None:
    """Reads the whole file, which also maps its pages before the first token needs them."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        with suppress(OSError):  # only a hint, and not every kernel takes it
            file.mapping.madvise(advice)
    data = memoryview(file.mapping)
    digest = xxhash.xxh3_64(data[file.data_start : -_CHECKSUM])
    digest.update(data[: file.data_start])
    if digest.digest() != data[-_CHECKSUM:]:
        raise ModelError(f"{file.path} is damaged (its checksum is wrong): prepare it again")


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


@contextmanager
def storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Lets one process at a time write `path`. The system frees the lock if its holder dies."""
    lock = FileLock(_beside(path, _LOCK))
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
    try:
        yield
    finally:
        _release(lock)


def _release(lock: BaseFileLock) -> None:
    # Deleted while still held: filelock starts again if the file that it wins has lost its name.
    with suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release()


def sweep(folder: Path) -> None:
    """Deletes the hidden files of killed writers, which can be as large as a model."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        lock = FileLock(partial.with_suffix(_LOCK))
        with suppress(OSError):  # Timeout is one: that writer is alive
            lock.acquire(blocking=False)
            try:
                partial.unlink()
            finally:
                _release(lock)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` only if the block ends well. The caller holds the lock."""
    partial = _beside(path, _PARTIAL)
    with storing(path):
        sweep(path.parent)
        try:
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def resume_folder(path: Path) -> Path:
    """Where an unfinished attempt to write `path` keeps what the next one can use."""
    return _beside(path, ".hotcold-resume")
