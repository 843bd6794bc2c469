"""A source's tensors, read a range of bytes at a time, from a file here or on the Hub.

They are read and not mapped, so that a process holds only the slice that it works on.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from hotcold.errors import ModelError, ReadError
from hotcold.sources.hub import File, HubFile
from hotcold.system.files import HeldFile

T = TypeVar("T")
Index = slice | np.ndarray  # of rows
_SLICE = 1 << 20  # values that are converted at a time
_CACHED_BYTES = 1 << 20
_LARGEST_LIKELY = 1e6  # no trained weight comes near, and almost half of all bit patterns exceed it


class ByteFile(Protocol):
    """Its `str` begins any message about it."""

    @property
    def size(self) -> int: ...

    def read(self, start: int, end: int) -> np.ndarray:
        """As uint8. The range lies within the file."""

    def fetch_again(self, start: int, end: int) -> bool:
        """For bytes that look damaged. Returns whether another read may give others."""


class LocalFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if path.exists() and not path.is_file():  # opening a pipe would block
                raise ModelError(f"{path} is not a regular file")
            self._file = HeldFile(path)
            self.size = self._file.stamp().size
        except FileNotFoundError as error:
            raise ModelError(f"{path} does not exist") from error
        except OSError as error:
            raise ReadError(f"{path} cannot be read: {error.strerror}") from error

    def __str__(self) -> str:
        return str(self._path)

    def read(self, start: int, end: int) -> np.ndarray:
        data = np.empty(end - start, np.uint8)
        try:
            if self._file.read(start, data, len(data)) < len(data):
                raise ReadError(f"{self} was cut short while it was being read")
        except OSError as error:
            raise ReadError(f"{self} cannot be read: {error.strerror}") from error
        return data

    def fetch_again(self, start: int, end: int) -> bool:
        return False


def open_bytes(file: File) -> ByteFile:
    opened = file if isinstance(file, HubFile) else LocalFile(file)
    if not opened.size:
        raise ModelError(f"{file} is empty")
    return opened


def read_header(file: File, read: Callable[[ByteFile], T]) -> T:
    """What `read` makes of the file. On the Hub it gets a second try, in case of damage."""
    opened = open_bytes(file)
    try:
        return read(opened)
    except ModelError as error:
        if isinstance(error, ReadError) or not opened.fetch_again(0, 0):
            raise
    return read(opened)


class Extent(NamedTuple):
    file: ByteFile
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class StoredArray:
    """Stands for an array in a file. A number gives the one below it, which is still unread, and
    any other index of the first axis gives the values."""

    file: ByteFile
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def extent(self) -> Extent:
        return Extent(self.file, self.start, self.start + self.nbytes)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        _, start, end = self.extent
        return np.asarray(self.file.read(start, end).view(self.dtype).reshape(self.shape), dtype)

    def __getitem__(self, index: int | Index | tuple[Index, slice]) -> Any:
        if isinstance(index, tuple):  # a few rows at a time, which then stay in the cache
            numbers = np.arange(len(self))[index[0]]
            some = np.array_split(numbers, 1 + len(numbers) * self._row_bytes // _CACHED_BYTES)
            return np.concatenate([self[rows][:, index[1]].copy() for rows in some])
        if isinstance(index, int):
            start = self.start + range(len(self))[index] * self._row_bytes
            return replace(self, start=start, shape=self.shape[1:])
        parts = [self.file.read(start, end) for _, start, end in self.extents(index)]
        data = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])
        return data.view(self.dtype).reshape(-1, *self.shape[1:])

    def reshape(self, *shape: int) -> Self:
        return replace(self, shape=shape)

    def extents(self, rows: Index) -> list[Extent]:
        """Where these rows lie, in their order, with one for each run of neighbours."""
        if isinstance(rows, slice) and rows.step is None:
            first, end, _ = rows.indices(len(self))
            runs = [(first, max(first, end))]
        else:
            numbers = np.arange(len(self))[rows] if isinstance(rows, slice) else rows
            pieces = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
            runs = [(int(run[0]), int(run[-1]) + 1) for run in pieces if len(run)]
        size = self._row_bytes
        return [Extent(self.file, self.start + a * size, self.start + b * size) for a, b in runs]

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


AnyArray = StoredArray | np.ndarray  # PyTorch's own files give the second kind


class Sliced:
    """Stands for a float32 matrix that may be too large to hold. It makes the rows asked for."""

    def __init__(self, shape: tuple[int, ...], rows: Callable[[Index], np.ndarray]) -> None:
        self.shape, self._rows = shape, rows

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: Index) -> np.ndarray:
        return self._rows(rows)


def slices(shape: tuple[int, ...]) -> Iterator[slice]:
    """Of an array's first axis, small enough to stay in the processor's cache."""
    count, step = shape[0], max(1, _SLICE // max(1, math.prod(shape[1:])))
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def finite_values(
    read: Callable[[], np.ndarray], stored: AnyArray, rows: Index, scales: AnyArray | None = None
) -> np.ndarray | None:
    """The floats that `read` makes of these rows and any scales. None if any is NaN or infinite.

    The Hub has no checksum for a part of a file. So rows with an unlikely value are fetched again.
    """
    for tries_left in (2, 1, 0):
        values = read()
        # The extremes show any NaN or infinity without a mask as large as the values.
        peak = np.maximum(-values.min(initial=0), values.max(initial=0))
        if peak <= _LARGEST_LIKELY or not (tries_left and isinstance(stored, StoredArray)):
            break
        extents = stored.extents(rows) + (
            [scales.extent] if isinstance(scales, StoredArray) else []
        )
        if not sum(file.fetch_again(start, end) for file, start, end in extents):
            break
    return values if np.isfinite(peak) else None


def float_rows(matrix: Any, rows: Index, what: str, columns: slice | None = None) -> np.ndarray:
    """Of what a container's `matrix` gives, checked by `finite_values`. `what` is a plural."""
    index = rows if columns is None else (rows, columns)
    values = finite_values(lambda: matrix[index].astype(np.float32), matrix, rows)
    if values is None:
        raise ModelError(f"{what} hold NaN or infinity")
    return values
