"""Reads a packed file's units into memory of our own, and checks each the first time."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from hotcold.errors import ModelError, WeightsLost
from hotcold.formats.checksums import Checksums
from hotcold.formats.expert_units import StoredExperts
from hotcold.formats.tensor_writer import PAGE
from hotcold.formats.tensorfile import TensorFile
from hotcold.parts.common.weights import Expert
from hotcold.system.mapping import stop_reading_ahead
from hotcold.weights.blocks import Block, finish
from hotcold.weights.disk import PIECE, THREADS, Disk, pages

_ROWS_A_THREAD = 4  # at least, since waking a thread takes as long as a few reads


def read_rows(disk: Disk, file: TensorFile, name: str, which: np.ndarray) -> np.ndarray:
    """(len(which), bytes) of a matrix of bytes."""
    (start, _), (_, size) = file.span(name), file.array(name).shape
    out, offsets = (
        np.empty((len(which), size), np.uint8),
        [start + size * n for n in which.tolist()],
    )
    threads = min(THREADS, -(-len(which) // _ROWS_A_THREAD))
    room = size + -size % PAGE + PAGE
    buffers = np.empty(threads * room + PAGE, np.uint8)  # mapping new pages would take longer
    buffers = buffers[-buffers.ctypes.data % PAGE :]

    def reads(thread: int) -> Iterator[tuple[int, np.ndarray]]:
        buffer = buffers[thread * room :]
        for place in range(thread, len(offsets), threads):
            first = offsets[place] % PAGE
            end = first + size
            yield offsets[place] - first, buffer[: end + -end % PAGE]
            out[place] = buffer[first:end]

    if threads == 1:  # on the I/O threads, they might wait for whole layers
        disk.read_each(reads(0))
    else:
        finish([disk.submit(partial(disk.read_each, reads(n))) for n in range(threads)])
    return out


class Reader:
    def __init__(self, file: TensorFile) -> None:
        stop_reading_ahead(file.mapping)  # what is read through it must bring in no more
        self.disk, self._file, self._checksums = Disk(file.path), file, Checksums(file)
        if not self._checksums.by_unit:  # version 1
            self._checksums.check_whole(self._pieces(0, self.disk.size))

    def block(self, block: Block) -> dict[str, np.ndarray]:
        buffer = pages(block.size)
        finish(block.start_reading(self.disk, buffer))
        return {name: self.tensor(name, buffer, place) for name, place in block.places.items()}

    def tensor(self, name: str, buffer: np.ndarray, place: int) -> np.ndarray:
        """One that has been read into `buffer`."""
        array = self._file.view(name, buffer.data, place)
        self._check(name, array)
        return array

    def expert(self, stored: StoredExperts, number: int, into: np.ndarray | None = None) -> Expert:
        start, _ = self._file.span(stored.name)
        unit = (pages(stored.unit_bytes) if into is None else into)[: stored.unit_bytes]
        self.disk.read(start + number * stored.unit_bytes, unit)
        self._check(stored.name, unit, number)
        try:
            return stored.view(unit)
        except ModelError as error:
            raise WeightsLost(str(error)) from error

    def check_on_disk(self, name: str) -> None:
        """Reads a tensor through, and keeps none of it."""
        self._checksums.check(name, self._pieces(*self._file.span(name)))

    def rows(self, name: str, which: np.ndarray) -> np.ndarray:
        """`read_rows`, of a matrix that `check_on_disk` has checked."""
        return read_rows(self.disk, self._file, name, which)

    def _check(self, name: str, unit: np.ndarray, row: int = 0) -> None:
        try:
            self._checksums.check(name, [unit.data], row)
        except ModelError as error:
            raise WeightsLost(str(error)) from error

    def _pieces(self, start: int, end: int) -> Iterator[memoryview]:
        """The file's bytes between these offsets."""
        buffer = pages(THREADS * PIECE // 2)
        for offset in range(start - start % PAGE, end, len(buffer)):
            size = min(len(buffer), end - offset)
            finish(self.disk.start(offset, buffer[: size + -size % PAGE]))
            yield buffer[max(0, start - offset) : size].data
