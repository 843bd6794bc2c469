"""A bounded cache of experts, shared by all layers and fed from disk."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from hotcold.parts.common.operators import Handle
from hotcold.system.mapping import lazy_bytes
from hotcold.weights.disk import THREADS, Disk, pages
from hotcold.weights.popularity import Popularity

# Takes a layer, one of its experts and a slot's bytes. Reads the expert into them, and loads it.
Load = Callable[[int, int, np.ndarray], Handle]


class _Slot(NamedTuple):
    memory: np.ndarray
    lent: bool
    loading: Future[Handle]


class ExpertCache:
    """One thread at a time may `fetch`, and any may use the rest meanwhile. A key is
    `layer * experts + expert`.

    A missing expert takes the slot of the one that is worth least. Rare experts therefore replace
    each other, and even a cache that is smaller than one token's picks keeps the commonest.

    Slots beyond its own are *lent*. Each of those is a mapping by itself, since to unmap memory is
    the one way to give it back that every system obeys at once, and that frees Windows' commit.
    """

    def __init__(
        self, disk: Disk, load: Load, slots: int, slot_bytes: int, shape: tuple[int, int]
    ) -> None:
        """`shape` is the model's layers, and the experts in each."""
        self.hits = self.misses = 0  # a step counts each expert that it needs once
        self.own_slots = self.slots = slots  # the second includes those that it may borrow
        self.popularity = Popularity(shape)
        self._disk, self._load, self._slot_bytes, self._shape = disk, load, slot_bytes, shape
        self._worth = self.popularity.worth.reshape(-1)  # a view, by key
        self._lock = threading.RLock()  # guards the rest, and no read waits for it
        own = pages(slots * slot_bytes)[: slots * slot_bytes].reshape(slots, slot_bytes)
        self._free = list(own[::-1])
        self._held: dict[int, _Slot] = {}  # by key
        self._absent = np.full(len(self._worth), np.inf)  # by key: 0 for those that are held
        self._wanted = np.zeros(len(self._worth), bool)  # by key: whether filling may read it
        self._unwritten: set[Future[Handle]] = set()  # reads into memory that was never used

    def held(self) -> np.ndarray:
        """(layers, experts) bool."""
        return np.asarray(self._absent == 0).reshape(self._shape)

    def written(self) -> int:
        """How many slots are sure to take memory now."""
        with self._lock:
            self._unwritten = {read for read in self._unwritten if not read.done()}
            return len(self._held) - len(self._unwritten)

    def expect(self, shares: np.ndarray, wanted: np.ndarray) -> None:
        """Both are (layers, experts): the share of tokens that is expected to pick each expert,
        and whether `fill_one` may read it."""
        self.popularity.expect(shares * wanted)
        self._wanted[:] = wanted.ravel()

    @property
    def has_room(self) -> bool:
        return len(self._held) < self.slots

    def fill_one(self) -> bool:
        """Reads the likeliest missing expert on this thread. False if there is no room, or no such
        expert. One that fails is raised once, and then left to the step that needs it."""
        with self._lock:
            candidates = self._wanted & (self._absent > 0)
            if not (candidates.any() and (unused := self._unused())):
                return False
            key = int(np.where(candidates, self._worth, -1).argmax())
            slot = self._hold(key, _Slot(*unused, Future()), fresh=True)
        try:
            slot.loading.set_result(self._load(*divmod(key, self._shape[1]), slot.memory))
        except Exception as error:
            slot.loading.set_exception(error)  # for a step that already waits for it
            self._wanted[key] = False
            self._forget(key, slot)
            raise
        return True

    def resize(self, slots: int) -> None:
        """To no fewer than its own. The lent slots that are worth least go. One that a step is
        computing is unmapped once that layer is done."""
        with self._lock:
            self.slots = max(slots, self.own_slots)
            excess = len(self._held) + len(self._free) - self.slots
            if excess > 0:
                lent = [key for key, slot in self._held.items() if slot.lent]
                for key in sorted(lent, key=self._worth.__getitem__)[:excess]:
                    self._take(key)

    def fetch(self, layer: int, picks: np.ndarray) -> Iterator[dict[int, Handle]]:
        """The experts in `picks`, (tokens, picks), by number, in groups that are ready together.

        Those in the cache come first, and the others are read while the caller computes them. A
        group is valid until the next is asked for. A pick of -1 is left out.
        """
        first = layer * self._shape[1]
        times = np.bincount(picks.ravel() + 1, minlength=self._shape[1] + 1)[1:]
        self.popularity.count(layer, times, len(picks))
        keys = [first + number for number in times.nonzero()[0].tolist()]
        with self._lock:
            found = {key: self._held[key] for key in keys if key in self._held}
        ready = {key: slot for key, slot in found.items() if slot.loading.done()}
        reading = {key: slot for key, slot in found.items() if key not in ready}
        # The rarest first: each then gives its slot to the next, and the commonest are left.
        missing = deque(sorted(set(keys).difference(found), key=self._worth.__getitem__))
        self.hits += len(found)
        self.misses += len(missing)
        del found  # which would keep lent slots mapped
        while ready or reading or missing:
            self._start(missing, reading, ready)
            if not ready:
                next(iter(reading.values())).loading.exception()  # waits for it
                ready = {key: slot for key, slot in reading.items() if slot.loading.done()}
                reading = {key: slot for key, slot in reading.items() if key not in ready}
                self._start(missing, reading, ready, may_evict=False)  # keeps the disk at work
            yield {key - first: self._result(key, slot) for key, slot in ready.items()}
            ready = {}

    def _start(
        self,
        missing: deque[int],
        reading: dict[int, _Slot],
        ready: Collection[int],
        may_evict: bool = True,
    ) -> None:
        """Moves as many keys from `missing` to `reading` as the disk and the slots allow."""
        while missing and len(reading) < THREADS:
            with self._lock:
                if not (slot := self._held.get(missing[0])):  # unless filling has just begun it
                    if not (room := (unused := self._unused())):
                        if not may_evict or (victim := self._victim([*ready, *reading])) is None:
                            return
                        room = self._take(victim)
                    load = partial(self._load, *divmod(missing[0], self._shape[1]), room[0])
                    slot = _Slot(*room, self._disk.submit(load))
                    self._hold(missing[0], slot, fresh=bool(unused))
            reading[missing.popleft()] = slot

    def _result(self, key: int, slot: _Slot) -> Handle:
        if slot.loading.exception():
            self._forget(key, slot)  # the next step that needs it tries again
        return slot.loading.result()

    def _victim(self, in_use: list[int]) -> int | None:
        worth = self._worth + self._absent
        worth[in_use] = np.inf
        key = int(worth.argmin())
        return key if worth[key] < np.inf else None

    def _unused(self) -> tuple[np.ndarray, bool] | None:
        """The memory of a slot that holds nothing, and whether it is lent."""
        if self._free:
            return self._free.pop(), False
        if self.has_room:  # also in place of one of its own, which Ctrl-C may have made it lose
            with suppress(OSError):  # as under `ulimit -v`: its own slots are enough to go on
                return lazy_bytes(self._slot_bytes, huge_pages=False), True
        return None

    def _hold(self, key: int, slot: _Slot, fresh: bool) -> _Slot:
        self._held[key] = slot
        self._absent[key] = 0
        if fresh:
            self._unwritten.add(slot.loading)
        return slot

    def _take(self, key: int) -> tuple[np.ndarray, bool]:
        """Empties a slot, and returns it as `_unused` would."""
        if not (loading := self._held[key].loading).done():  # filling's, or an interrupted step's
            wait([loading])
        self._unwritten.discard(loading)
        self._absent[key] = np.inf
        return self._held.pop(key)[:2]

    def _forget(self, key: int, slot: _Slot) -> None:
        with self._lock:
            if self._held.get(key) is slot:
                self._take(key)
                if not slot.lent:
                    self._free.append(slot.memory)
