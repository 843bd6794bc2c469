"""A safetensors file, memory-mapped read-only."""

import math
from pathlib import Path

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.tensor_header import Entry, TensorHeader, is_supported
from hotcold.system.mapping import MappedFile, map_read_only
from hotcold.system.paths import long_path


class TensorFile:
    """Named arrays that share the file's pages. The mapping lasts as long as any of them."""

    def __init__(self, path: Path) -> None:
        self.path = path = long_path(path)
        self.mapping = mapping = map_file(path)
        try:
            header = TensorHeader(path, len(mapping), lambda start, end: mapping[start:end])
            self._entries = header.entries
            self.types = {name: entry.kind for name, entry in self._entries.items()}
            self._dtypes = {n: header.dtype(n) for n, t in self.types.items() if is_supported(t)}
        except ModelError:
            mapping.close()
            raise
        self._header, self.metadata, self.data_start = header, header.metadata, header.data_start
        self.names = tuple(self._entries)

    def array(self, name: str) -> np.ndarray:
        """A read-only view of one tensor."""
        return self.view(name, self.mapping, self._entry(name).start)

    def span(self, name: str) -> tuple[int, int]:
        """Where in the file a tensor starts and ends."""
        return self._entry(name)[:2]

    def view(self, name: str, data: MappedFile | memoryview, offset: int) -> np.ndarray:
        """Of a tensor whose bytes lie at `offset` in `data`."""
        shape = self._entries[name].shape
        dtype = self._dtypes[name] if name in self._dtypes else self._header.dtype(name)
        flat: np.ndarray = np.frombuffer(data, dtype, math.prod(shape), offset)
        try:
            return flat.reshape(shape)
        except ValueError as error:  # huge dimensions beside an empty one
            raise ModelError(f"{self.path}: {name!r} has an impossible shape") from error

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise ModelError(f"{self.path} has no tensor {name!r}")
        return self._entries[name]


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
