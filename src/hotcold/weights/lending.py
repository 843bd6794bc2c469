"""Lends a cache of experts the part of the RAM budget that nothing else is using now.

What is in use is measured, since estimates must allow for the worst. Whoever is about to take more
than a few MiB *claims* it first, and the caches give up their lent slots before that call returns.
Claims are the whole process's, as the budget is.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hotcold.system.memory import own_memory_bytes
from hotcold.system.process import around_fork
from hotcold.weights.budget import MIB
from hotcold.weights.expert_cache import ExpertCache

# Never lent, for what nobody claims: new threads, small imports, and the heap's unevenness.
_MARGIN, _MARGIN_SHARE = 16 * MIB, 256  # bytes, and that part of the budget on top
# More that it keeps free whenever it resizes a cache. Each time that a cache shrinks it loses a
# whole shelf, so it must not do that for every page by which a KV cache or a draft grows.
_STEADY = 8 * MIB
_LOOK_EVERY = 0.1  # seconds, at the machine's free memory, which takes a millisecond to read

_lock = threading.RLock()  # reentrant, since the garbage collector may end a request
_loans: "weakref.WeakSet[Loan]" = weakref.WeakSet()
_claimed = 0  # bytes

around_fork(_lock.acquire, _lock.release)


class Loan:
    def __init__(
        self,
        cache: ExpertCache,
        slot_bytes: int,
        ceiling: int,
        most_slots: int,
        machine_room: Callable[[], int] | None = None,
    ) -> None:
        """`ceiling` is for the resident memory of the whole process. `machine_room` gives the bytes
        that other programs leave it to grow by, if it is to give way to them."""
        self.cache, self._slot_bytes, self._most_slots = cache, slot_bytes, most_slots
        self._margin = _MARGIN + ceiling // _MARGIN_SHARE
        self._ceiling = self._machine_ceiling = ceiling
        self._machine_room, self._looked = machine_room, -math.inf
        with _lock:
            _loans.add(self)

    def extend(self, kept_back: int = 0) -> None:
        """Lends all that is unused and unclaimed, but for so many bytes."""
        with _lock:
            slots = min(self._fitting(_STEADY + kept_back + self._of_others()), self._most_slots)
            if slots > self.cache.slots:
                self.cache.resize(slots)

    def recall(self) -> None:
        """Takes back as much as is claimed, or has been taken without a claim."""
        cache, others = self.cache, self._of_others()
        if cache.slots > cache.own_slots and self._fitting(others) < cache.slots:
            cache.resize(self._fitting(others + _STEADY))

    def has_memory(self) -> bool:
        """Whether filling may read one more expert. Memory that was unused when it was lent may
        have been taken since. This never waits for a claim, which may be waiting for filling."""
        written, fitting = self.cache.written(), self._fitting(0)
        return not self.cache.crowded and written < max(fitting, self.cache.own_slots)

    def promised(self) -> int:
        return max(0, self.cache.own_slots - self.cache.written()) * self._slot_bytes

    def _of_others(self) -> int:
        return sum(loan.promised() for loan in list(_loans) if loan is not self)

    def _fitting(self, beside: int) -> int:
        """The slots for which there is memory beside so many bytes. It also tells the cache whether
        the machine is crowded."""
        written = self.cache.written()  # first: a slot that is read meanwhile then counts twice
        used = own_memory_bytes()
        if self._machine_room:
            if (now := time.monotonic()) >= self._looked + _LOOK_EVERY:
                self._machine_ceiling, self._looked = used + self._machine_room(), now
            self.cache.crowded = used >= self._machine_ceiling
        unused = min(self._ceiling, self._machine_ceiling) - self._margin - used - _claimed
        return written + (unused - beside) // self._slot_bytes


def promised_bytes() -> int:
    """Of the slots that this process's caches own, and have yet to fill."""
    with _lock:
        return sum(loan.promised() for loan in list(_loans))


def claim(size: int) -> None:
    """Keeps so many bytes free of experts until `release`, beyond all that are in use."""
    _add(size)
    if size:
        _recall_all()


def release(size: int) -> None:
    _add(-size)


@contextmanager
def needed(size: int) -> Iterator[None]:
    """Around work that may take so many more bytes. What it keeps is measured afterwards."""
    _add(size)
    try:
        if size:
            _recall_all()
        yield
    finally:
        release(size)


def _add(size: int) -> None:
    global _claimed
    with _lock:
        _claimed += size


def _recall_all() -> None:
    with _lock:
        loans = list(_loans)
        for loan in loans:
            loan.recall()
    for loan in loans:  # without the lock, since the garbage collector may need it in that layer
        loan.cache.in_use.wait_for_shed()
