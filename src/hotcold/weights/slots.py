"""The memory of a cache of experts: slots of one size, some its own and some lent."""

from collections.abc import Mapping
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
        self.mapped = self.limit = own  # slots: those that have addresses, and the most that may
        self._slot_bytes, self._numbers = slot_bytes, count(_OWN + 1)
        self._lent: dict[int, int] = {}  # the slots on each shelf
        memory = pages(own * slot_bytes)[: own * slot_bytes].reshape(own, slot_bytes)
        self._free = [Slot(each, _OWN) for each in memory[::-1]]

    @property
    def has_room(self) -> bool:
        return bool(self._free) or self.mapped < self.limit

    def take(self) -> Slot | None:
        """One that holds nothing."""
        if self.has_room and not self._free:
            size = min(-(-_SHELF_BYTES // self._slot_bytes), self.limit - self.mapped)
            with suppress(OSError):  # as under `ulimit -v`: its own slots are enough to go on
                memory = lazy_bytes(size * self._slot_bytes, huge_pages=True).reshape(size, -1)
                shelf = next(self._numbers)
                self._lent[shelf], self.mapped = size, self.mapped + size
                self._free += (Slot(each, shelf) for each in memory[::-1])
        return self._free.pop() if self._free else None

    def put_back(self, slot: Slot) -> None:
        self._free.append(slot)

    def shed(self, worth: Mapping[int, float]) -> set[int]:
        """Lets go of as many shelves as the limit demands, and returns them. `worth` is that of
        each shelf's contents. One is unmapped when the last reference to its slots goes."""
        gone = set()
        for shelf in sorted(self._lent, key=lambda shelf: worth[shelf] / self._lent[shelf]):
            if self.mapped > self.limit:
                self.mapped -= self._lent.pop(shelf)
                gone.add(shelf)
        self._free = [slot for slot in self._free if slot.shelf not in gone]
        return gone
