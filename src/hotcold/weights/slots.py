"""The memory of a cache of experts: slots of one size, some its own and some lent."""

from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import numpy as np

from hotcold.system.mapping import lazy_bytes
from hotcold.weights.disk import pages

# Several huge pages, since a read into small ones takes up to twice as long.
_SHELF_BYTES = 12 << 20
_OWN = 0  # the number of the shelf that is never given back


class Slot(NamedTuple):
    memory: np.ndarray
    shelf: int


class Slots:
    """Lent slots lie on *shelves*. Each is a mapping by itself, since to unmap memory is the one
    way to give it back that every system obeys at once, and that frees Windows' commit."""

    def __init__(self, own: int, slot_bytes: int) -> None:
        self._own = self.limit = own  # the limit is the most slots that may have addresses
        self._slot_bytes, self._numbers = slot_bytes, count(_OWN + 1)
        self._lent: dict[int, int] = {}  # the slots on each shelf
        memory = pages(own * slot_bytes)[: own * slot_bytes].reshape(own, slot_bytes)
        self._free = [Slot(each, _OWN) for each in memory[::-1]]

    @property
    def mapped(self) -> int:
        return self._own + sum(self._lent.values())

    @property
    def has_room(self) -> bool:
        return bool(self._free) or self.mapped < self.limit

    def take(self) -> Slot | None:
        """One that holds nothing."""
        if not self._free and (room := self.limit - self.mapped) > 0:
            size = min(-(-_SHELF_BYTES // self._slot_bytes), room)
            with suppress(OSError):  # as under `ulimit -v`: its own slots are enough to go on
                memory = lazy_bytes(size * self._slot_bytes, huge_pages=True).reshape(size, -1)
                shelf = next(self._numbers)
                self._lent[shelf] = size
                self._free += (Slot(each, shelf) for each in memory[::-1])
        return self._free.pop() if self._free else None

    def put_back(self, slot: Slot) -> None:
        self._free.append(slot)

    def beyond(self, limit: int, worth: Mapping[int, float], busy: Container[int]) -> set[int]:
        """The shelves that must go for such a limit. `worth` is that of each shelf's contents, and
        the `busy` ones go last, since a step keeps them mapped."""
        lent, excess, chosen = self._lent, self.mapped - limit, set()
        for shelf in sorted(lent, key=lambda shelf: (shelf in busy, worth[shelf] / lent[shelf])):
            if excess > 0:
                excess -= lent[shelf]
                chosen.add(shelf)
        return chosen

    def shed(self, shelves: set[int]) -> None:
        """Lets go of empty ones. Each is unmapped when the last reference to its slots goes."""
        self._free = [slot for slot in self._free if slot.shelf not in shelves]
        self._lent = {shelf: size for shelf, size in self._lent.items() if shelf not in shelves}
