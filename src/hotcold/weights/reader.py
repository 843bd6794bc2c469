"""Reads a packed file's units into memory of our own, and checks each the first time."""

import mmap
from collections.abc import Iterator

import numpy as np

from hotcold.errors import ModelError, WeightsLost
from hotcold.formats.checksums import Checksums
from hotcold.formats.expert_units import StoredExperts
from hotcold.formats.tensorfile import TensorFile
from hotcold.formats.weights import Expert
from hotcold.weights.blocks import Block, finish
from hotcold.weights.disk import PIECE, THREADS, Disk, pages


class Reader:
    def __init__(self, file: TensorFile) -> None:
        file.mapping.madvise(mmap.MADV_RANDOM)  # what is read through it must bring in no more
        self.disk, self._file, self._checksums = Disk(file.path), file, Checksums(file)
        if not self._checksums.by_unit:  # version 1
            self._checksums.check_whole(self._pieces())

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
        return stored.view(unit)

    def _check(self, name: str, unit: np.ndarray, row: int = 0) -> None:
        try:
            self._checksums.check(name, unit, row)
        except ModelError as error:
            raise WeightsLost(str(error)) from error

    def _pieces(self) -> Iterator[memoryview]:
        """The whole file."""
        buffer = pages(THREADS * PIECE // 2)
        for offset in range(0, self.disk.size, len(buffer)):
            size = min(len(buffer), self.disk.size - offset)
            finish(self.disk.start(offset, buffer[: size + -size % PIECE]))
            yield buffer[:size].data
