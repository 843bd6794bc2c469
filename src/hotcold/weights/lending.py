"""Lends a cache of experts the part of the RAM budget that nothing else is using now.

What is in use is measured, since estimates must allow for the worst. Whoever is about to take more
than a few MiB *claims* it first, and the caches give up their lent slots before that call returns.
Claims are the whole process's, as the budget is.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from hotcold.system.memory import own_memory_bytes
from hotcold.system.process import around_fork
from hotcold.weights.budget import MIB
from hotcold.weights.expert_cache import ExpertCache

# Never lent, for what nobody claims: new threads, small imports, and the heap's unevenness.
_MARGIN, _MARGIN_SHARE = 16 * MIB, 256  # bytes, and that part of the budget on top
_STEADY = 2 * MIB  # more that it keeps free when it lends, or every step would trade a slot

_lock = threading.RLock()  # reentrant, since the garbage collector may end a request
_loans: "weakref.WeakSet[Loan]" = weakref.WeakSet()
_claimed = 0  # bytes

around_fork(_lock.acquire, _lock.release)


class Loan:
    def __init__(self, cache: ExpertCache, slot_bytes: int, ceiling: int, most_slots: int) -> None:
        """`ceiling` is for the resident memory of the whole process."""
        self._cache, self._slot_bytes, self._most_slots = cache, slot_bytes, most_slots
        self._ceiling = ceiling - _MARGIN - ceiling // _MARGIN_SHARE
        with _lock:
            _loans.add(self)

    def extend(self) -> None:
        """Lends all that is unused and unclaimed."""
        with _lock:
            if (slots := min(self._fitting(_STEADY), self._most_slots)) > self._cache.slots:
                self._cache.resize(slots)

    def recall(self) -> None:
        """Takes back as much as is claimed, or has been taken without a claim."""
        cache = self._cache
        if cache.slots > cache.own_slots and (slots := self._fitting(0)) < cache.slots:
            cache.resize(slots)

    def _fitting(self, beside: int) -> int:
        written = self._cache.written()  # first: a slot that is read meanwhile then counts twice
        unused = self._ceiling - own_memory_bytes() - _claimed - beside
        return written + unused // self._slot_bytes


def claim(size: int) -> None:
    """Keeps so many bytes free of experts until `release`, beyond all that are in use."""
    global _claimed
    with _lock:
        _claimed += size
        for loan in list(_loans) if size else ():
            loan.recall()


def release(size: int) -> None:
    global _claimed
    with _lock:
        _claimed -= size


@contextmanager
def needed(size: int) -> Iterator[None]:
    """Around work that may take so many more bytes. What it keeps is measured afterwards."""
    try:
        claim(size)
        yield
    finally:
        release(size)
