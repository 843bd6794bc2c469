"""How keys and values leave a sequence's state as bytes, and come back into another."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from hotcold.backends.cpu import PAGE

# Fills an array with the start of the next so many bytes, and passes over the rest of those.
Read = Callable[[np.ndarray, int], None]


class Cache(Protocol):
    """The keys and values of one sequence in some layers. `stored` starts on a page."""

    def nbytes(self, stored: range) -> int: ...

    def export(self, stored: range) -> Iterable[np.ndarray]: ...

    def fill(self, stored: range, wanted: range, read: Read) -> None:
        """From what `export` gave. It sets at least the `wanted` among the `stored` positions, and
        the sequence must have the stored tokens up to the last of those."""


class HostCache:
    """Of one layer on the CPU. Only whole pages move."""

    def __init__(self, pages: np.ndarray) -> None:
        self._pages = pages

    def nbytes(self, stored: range) -> int:
        return int(-(-len(stored) // PAGE) * self._pages[0].nbytes)

    def export(self, stored: range) -> Iterable[np.ndarray]:
        return [self._pages[pages_of(stored)]]

    def fill(self, stored: range, wanted: range, read: Read) -> None:
        read(self._pages[pages_of(range(stored.start, wanted.stop))], self.nbytes(stored))


def pages_of(positions: range) -> slice:
    return slice(positions.start // PAGE, -(-positions.stop // PAGE))


def read_floats(read: Read, count: int) -> np.ndarray:
    floats = np.empty(count, np.float32)
    read(floats, floats.nbytes)
    return floats
