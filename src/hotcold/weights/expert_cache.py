"""A bounded cache of experts, shared by all layers and fed from disk."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial

import numpy as np

from hotcold.parts.common.operators import Handle
from hotcold.weights.disk import THREADS, Disk, pages

# An expert's count shrinks by this for each token. The hot set differs from one text to the next,
# and on Granite this predicted the next picks better than the profile or recency did.
_DECAY = 0.97
# A step counts as this many tokens at most, so that a long prompt cannot flush the hot set.
_MOST_TOKENS = 4
_FREE = -1

# Takes a layer, one of its experts and a slot's bytes. Reads the expert into them, and loads it.
Load = Callable[[int, int, np.ndarray], Handle]


class ExpertCache:
    """Only one thread at a time may use it. A key is `layer * experts + expert`.

    A missing expert takes the slot of the one with the lowest count. Rare experts therefore replace
    each other, and even a cache that is smaller than one token's picks keeps the commonest.
    """

    def __init__(
        self, disk: Disk, load: Load, slots: int, slot_bytes: int, shape: tuple[int, int]
    ) -> None:
        """`shape` is the model's layers, and the experts in each."""
        self.hits = self.misses = 0  # a step counts each expert that it needs once
        self._disk, self._load, self.slots = disk, load, slots
        self._slots = pages(slots * slot_bytes)[: slots * slot_bytes].reshape(slots, slot_bytes)
        self._layers, self._experts = shape
        # By key. The last is that of the key _FREE, and below any other.
        self._counts = np.append(np.zeros(shape), -1)
        self._keys = np.full(slots, _FREE)  # by slot
        self._slot_of: dict[int, int] = {}  # by key
        self._loading: list[Future[Handle] | None] = [None] * slots

    def held(self) -> np.ndarray:
        """(layers, experts) bool. Any thread may ask."""
        held = np.zeros(len(self._counts), bool)
        held[self._keys] = True
        return held[:-1].reshape(self._layers, self._experts)

    def fill(self, shares: np.ndarray, wanted: np.ndarray) -> Iterator[None]:
        """Reads the likeliest of the `wanted` experts, and yields for each. Both arrays are
        (layers, experts). `shares` has the share of tokens that is expected to pick each."""
        counts = self._counts[:-1]
        counts[:] = (shares * wanted).ravel() / (1 - _DECAY)
        keys = np.flatnonzero(wanted)
        likeliest = keys[np.argsort(-counts[keys], kind="stable")[: self.slots]]
        reading: deque[int] = deque()
        for slot, key in enumerate(sorted(likeliest.tolist())):  # in the file's order
            self._start(key, slot)
            reading.append(key)
            if len(reading) > 2 * THREADS:
                self._finish(reading.popleft())
            yield
        for key in reading:
            self._finish(key)

    def fetch(self, layer: int, picks: np.ndarray) -> Iterator[dict[int, Handle]]:
        """The experts in `picks`, (tokens, picks), by number, in groups that are ready together.

        Those in the cache come first, and the others are read while the caller computes them. A
        group is valid until the next is asked for. A pick of -1 is left out.
        """
        first = layer * self._experts
        times = np.bincount(picks.ravel() + 1, minlength=self._experts + 1)[1:]
        self._count(first, times, len(picks))
        keys = (first + np.flatnonzero(times)).tolist()
        ready = [key for key in keys if key in self._slot_of]
        # The rarest first: each then gives its slot to the next, and the commonest are left.
        missing = deque(sorted(set(keys) - set(ready), key=self._counts.__getitem__))
        self.hits += len(ready)
        self.misses += len(missing)
        reading: list[int] = []
        while ready or reading or missing:
            while missing and len(reading) < THREADS and len(ready) + len(reading) < self.slots:
                self._start(missing[0], self._victim(ready + reading))
                reading.append(missing.popleft())
            if not ready:
                self._finish(reading[0])
                ready = [key for key in reading if self._future(key).done()]
                reading = [key for key in reading if key not in ready]
            yield {key - first: self._finish(key) for key in ready}
            ready = []

    def _count(self, first: int, times: np.ndarray, tokens: int) -> None:
        kept = _DECAY ** min(tokens, _MOST_TOKENS)
        counts = self._counts[first : first + self._experts]
        counts *= kept
        counts += times * ((1 - kept) / (1 - _DECAY) / tokens)

    def _victim(self, in_use: Sequence[int]) -> int:
        counts = self._counts[self._keys]
        counts[[self._slot_of[key] for key in in_use]] = np.inf
        return int(counts.argmin())

    def _start(self, key: int, slot: int) -> None:
        self._empty(slot)
        layer, expert = divmod(key, self._experts)
        load = partial(self._load, layer, expert, self._slots[slot])
        self._loading[slot] = self._disk.submit(load)
        self._keys[slot] = key
        self._slot_of[key] = slot

    def _finish(self, key: int) -> Handle:
        future = self._future(key)
        if future.exception():
            self._empty(self._slot_of[key])  # the next step that needs it tries again
        return future.result()

    def _empty(self, slot: int) -> None:
        self._slot_of.pop(int(self._keys[slot]), None)
        self._keys[slot] = _FREE
        if (future := self._loading[slot]) and not future.done():  # a step was interrupted
            wait([future])
        self._loading[slot] = None

    def _future(self, key: int) -> Future[Handle]:
        future = self._loading[self._slot_of[key]]
        assert future
        return future
