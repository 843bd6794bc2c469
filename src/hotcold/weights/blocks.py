"""Tensors that are read from the file together, into one buffer."""

from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from hotcold.formats.tensor_writer import PAGE
from hotcold.formats.tensorfile import TensorFile
from hotcold.weights.disk import Disk


class _Run(NamedTuple):
    """Adjacent pages of the file."""

    offset: int
    place: int  # in the buffer
    size: int


class Block:
    def __init__(self, file: TensorFile, names: Iterable[str]) -> None:
        self.places: dict[str, int] = {}  # of each tensor in the buffer
        self._runs: list[_Run] = []
        for name in sorted(names, key=file.span):
            start, end = file.span(name)
            first_page = start - start % PAGE
            if self._runs and first_page <= self._runs[-1].offset + self._runs[-1].size:
                run = self._runs.pop()
            else:
                run = _Run(first_page, self.size, 0)
            self._runs.append(run._replace(size=end + -end % PAGE - run.offset))
            self.places[name] = run.place + start - run.offset

    @property
    def size(self) -> int:
        """Of the buffer, in bytes."""
        return self._runs[-1].place + self._runs[-1].size if self._runs else 0

    def start_reading(self, disk: Disk, buffer: np.ndarray) -> list[Future[None]]:
        return [
            read
            for offset, place, size in self._runs
            for read in disk.start(offset, buffer[place : place + size])
        ]


def finish(reads: list[Future[None]]) -> None:
    """Raises the first failure, once nothing writes to the buffer any more."""
    wait(reads)
    for read in reads:
        read.result()
