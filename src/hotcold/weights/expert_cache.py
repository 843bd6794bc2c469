"""A bounded cache of experts, shared by all layers and fed from disk."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

import numpy as np

from hotcold.parts.common.operators import Handle
from hotcold.weights.disk import THREADS, Disk, pages
from hotcold.weights.in_use import InUse
from hotcold.weights.popularity import Popularity, times_picked
from hotcold.weights.slots import Slot, Slots

# Takes a layer, one of its experts and a slot's bytes. Reads the expert into them, and loads it.
Load = Callable[[int, int, np.ndarray], Handle]


class _Held(NamedTuple):
    slot: Slot
    loading: Future[Handle]


class ExpertCache:
    """One thread at a time may `fetch`, and any may use the rest meanwhile. A key is
    `layer * experts + expert`.

    A missing expert takes the slot of the one that is worth least. Rare experts therefore replace
    each other, and even a cache that is smaller than one token's picks keeps the commonest.
    """

    def __init__(
        self, disk: Disk, load: Load, slots: int, slot_bytes: int, shape: tuple[int, int]
    ) -> None:
        """`shape` is the model's layers, and the experts in each."""
        self.hits = self.misses = 0  # a step counts each expert that it needs once
        self.own_slots = slots
        self.crowded = False  # whether the machine has no memory for slots that were never used
        self.popularity = Popularity(shape)
        self.in_use = InUse()
        self._disk, self._load, self._shape = disk, load, shape
        self._worth = self.popularity.worth.reshape(-1)  # a view, by key
        self._lock = threading.RLock()  # guards changes to the rest; no read waits for it
        self._slots = Slots(slots, slot_bytes)
        self._held: dict[int, _Held] = {}  # by key
        self._loaded: dict[int, Handle] = {}  # of those, the ones that a step has had
        self._absent = np.full(len(self._worth), np.inf)  # by key: 0 for those that are held
        self._wanted = np.zeros(len(self._worth), bool)  # by key: whether filling may read it
        self._unwritten: set[Future[Handle]] = set()  # reads into memory that was never used

    @property
    def slots(self) -> int:
        """With those that it may borrow."""
        return self._slots.limit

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
        return self._slots.has_room

    def fill_one(self) -> bool:
        """Reads the likeliest missing expert on this thread. False if there is no room, or no such
        expert. One that fails is raised once, and then left to the step that needs it."""
        with self._lock:
            candidates = self._wanted & (self._absent > 0)
            if not (candidates.any() and (slot := self._take())):
                return False
            key = int(np.where(candidates, self._worth, -1).argmax())
            self._hold(key, held := _Held(slot, Future()), fresh=True)
        try:
            held.loading.set_result(self._load(*divmod(key, self._shape[1]), slot.memory))
        except Exception as error:
            held.loading.set_exception(error)  # for a step that already waits for it
            self._wanted[key] = False
            self._forget(key, held)
            raise
        return True

    def resize(self, slots: int) -> None:
        """To no fewer than its own. The shelves that are worth least go, and those that a step is
        computing only if they must: see `InUse.wait_for_shed`."""
        with self._lock:
            if self._slots.mapped > (limit := max(slots, self.own_slots)):
                worth = defaultdict[int, float](float)
                for key, held in self._held.items():
                    worth[held.slot.shelf] += self._worth[key]
                in_use = self.in_use.current()
                busy = {self._held[key].slot.shelf for key in in_use if key in self._held}
                gone = self._slots.beyond(limit, worth, busy)
                keys = [key for key, held in self._held.items() if held.slot.shelf in gone]
                for key in keys:
                    self._slots.put_back(self._empty(key))
                self._slots.shed(gone)
                self.in_use.note_shed(keys)
            self._slots.limit = limit  # last, so that after Ctrl-C the next claim tries again

    def fetch(self, layer: int, picks: np.ndarray) -> Iterator[dict[int, Handle]]:
        """The experts in `picks`, (tokens, picks), by number, in groups that are ready together.

        Those in the cache come first, and the others are read while the caller computes them. A
        group is valid until the next is asked for. A pick of -1 is left out.
        """
        first = layer * self._shape[1]
        times = times_picked(picks, self._shape[1])
        self.popularity.count(layer, times, len(picks))
        picked = times.nonzero()[0]
        numbers, loaded = picked.tolist(), self._loaded
        with self.in_use.layer(first + picked):
            ready = {n: handle for n in numbers if (handle := loaded.get(first + n)) is not None}
            self.hits += len(ready)
            if len(ready) < len(numbers):
                yield from self._read(first, ready, [first + n for n in numbers if n not in ready])
            elif ready:
                yield ready

    def _read(
        self, first: int, ready: dict[int, Handle], keys: list[int]
    ) -> Iterator[dict[int, Handle]]:
        """The groups of `fetch`, if it needs these keys beside the experts that are `ready`."""
        with self._lock:
            reading = {key: self._held[key] for key in keys if key in self._held}  # by filling
        # The rarest first: each then gives its slot to the next, and the commonest are left.
        missing = deque(sorted(set(keys).difference(reading), key=self._worth.__getitem__))
        self.hits += len(reading)
        self.misses += len(missing)
        while ready or reading or missing:
            self._start(missing, reading, [first + number for number in ready])
            if not ready:
                next(iter(reading.values())).loading.exception()  # waits for it
            for key in [key for key, held in reading.items() if held.loading.done()]:
                ready[key - first] = self._result(key, reading.pop(key))
            self._start(missing, reading, None)  # keeps the disk at work while the cache fills
            yield ready
            ready = {}

    def _start(
        self, missing: deque[int], reading: dict[int, _Held], in_use: list[int] | None
    ) -> None:
        """Moves as many keys from `missing` to `reading` as the disk and the slots allow. It may
        evict all but the keys `in_use`, or with None nothing."""
        while missing and len(reading) < THREADS:
            with self._lock:
                if (key := missing[0]) not in self._held:  # unless filling has just begun it
                    if not (slot := (unused := self._take())):
                        if in_use is None or (victim := self._victim([*in_use, *reading])) is None:
                            return
                        slot = self._empty(victim)
                    try:
                        load = partial(self._load, *divmod(key, self._shape[1]), slot.memory)
                        self._hold(key, _Held(slot, self._disk.submit(load)), fresh=bool(unused))
                    except BaseException:  # after Ctrl-C, a read may or may not be writing to it
                        self._slots.put_back(slot._replace(memory=pages(len(slot.memory))))
                        raise
                reading[missing.popleft()] = self._held[key]

    def _take(self) -> Slot | None:
        """An empty slot. In a crowded machine, it gets only enough to keep the disk at work."""
        return None if self.crowded and len(self._held) >= THREADS else self._slots.take()

    def _result(self, key: int, held: _Held) -> Handle:
        with self._lock:
            if held.loading.exception():
                self._forget(key, held)  # the next step that needs it tries again
            elif self._held.get(key) is held:
                self._loaded[key] = held.loading.result()
        return held.loading.result()

    def _victim(self, in_use: list[int]) -> int | None:
        worth = self._worth + self._absent
        worth[in_use] = np.inf
        key = int(worth.argmin())
        return key if worth[key] < np.inf else None

    def _hold(self, key: int, held: _Held, fresh: bool) -> None:
        self._held[key] = held
        self._absent[key] = 0
        if fresh:
            self._unwritten.add(held.loading)

    def _empty(self, key: int) -> Slot:
        if not (loading := self._held[key].loading).done():  # filling's, or an interrupted step's
            wait([loading])
        self._unwritten.discard(loading)
        self._loaded.pop(key, None)
        self._absent[key] = np.inf
        return self._held.pop(key).slot

    def _forget(self, key: int, held: _Held) -> None:
        with self._lock:
            if self._held.get(key) is held:
                self._slots.put_back(self._empty(key))
