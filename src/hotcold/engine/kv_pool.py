"""A bounded pool of KV caches. Those that no request is using form the prefix cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

MOST_IDLE = 32  # conversations in the prefix cache
LEAST_COPY = 16  # tokens: a shorter prefix does not justify holding on to its slot


class Memory(Protocol):
    """The real caches, by slot number."""

    def allocate(self, slot: int, capacity: int) -> None: ...

    def fill(self, source: int, target: int, length: int) -> None: ...

    def free(self, slot: int) -> None: ...


@dataclass(eq=False)
class Slot:
    number: int
    capacity: int
    tokens: list[int] = field(default_factory=list)  # whose keys and values it holds
    prompt_length: int = 0  # of the request that used it last
    pending: list[int] = field(default_factory=list)  # to prefill when the engine is idle


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class KVPool:
    """The capacities of all slots never add up to more than `size` tokens."""

    def __init__(self, memory: Memory, size: int, keep_replies: bool) -> None:
        """`keep_replies` says that decoding writes the same keys and values as prefill."""
        self.size, self.keep_replies = size, keep_replies
        self.busy: list[Slot] = []
        self.idle: list[Slot] = []  # the least recently used first
        self._memory, self._numbers = memory, count()

    @property
    def room(self) -> int:
        """Tokens that are free, or that eviction would free."""
        return self.size - sum(slot.capacity for slot in self.busy)

    def find(self, prefix: Sequence[int]) -> tuple[Slot | None, int]:
        """The slot that holds most of `prefix` as prefill would write it, and how much."""
        best, most = None, 0
        for slot in (*reversed(self.idle), *self.busy):
            length = shared_length(slot.tokens, prefix)
            if slot in self.busy and not self.keep_replies:
                length = min(length, slot.prompt_length)
            if length > most:
                best, most = slot, length
        return best, most

    def claim(self, prefix: Sequence[int], least: int, capacity: int) -> Slot:
        """A slot with what is known of `prefix`. It has `capacity`, for which there must be room,
        or else `least`, if only that saves the prefix."""
        source, length = self.find(prefix)
        continued = False
        if source in self.idle and source:
            # The source's whole prompt recurs, so its conversation has moved on to this request.
            continued = length >= source.prompt_length - 1
            crowded = source.capacity + capacity > self.room
            if (continued or crowded) and source.capacity >= (least if crowded else capacity):
                self.idle.remove(source)
                self.busy.append(source)
                del source.tokens[length:], source.pending[:]
                return source
            if crowded:
                source = None
        if source is None or (length < LEAST_COPY and not continued):
            return self._new(capacity, None, 0)
        slot = self._new(capacity, source, length)
        if continued:
            self.drop(source)
        return slot

    def grow(self, slot: Slot, capacity: int) -> Slot:
        """Moves a busy slot into a larger one, for which there must be room beside it."""
        larger = self._new(capacity, slot, len(slot.tokens))
        larger.prompt_length = slot.prompt_length
        self.drop(slot)
        return larger

    def release(self, slot: Slot, expected: Sequence[int] = ()) -> None:
        """Leaves a busy slot to the prefix cache. The next prompt may begin with `expected`."""
        if not self.keep_replies:
            del slot.tokens[slot.prompt_length :]
        if expected:
            del slot.tokens[shared_length(slot.tokens, expected) :]
            if slot.capacity < len(expected) <= self.room:
                slot = self.grow(slot, len(expected))
            slot.pending = list(expected[len(slot.tokens) : slot.capacity])
        slot.prompt_length = min(slot.prompt_length, len(slot.tokens))
        if not slot.tokens:
            self.drop(slot)
            return
        for other in self.idle[:]:
            if shared_length(other.tokens, slot.tokens) >= other.prompt_length:
                self.drop(other)
        self.busy.remove(slot)
        self.idle.append(slot)
        if len(self.idle) > MOST_IDLE:
            self.drop(self.idle[0])

    def drop(self, slot: Slot) -> None:
        (self.busy if slot in self.busy else self.idle).remove(slot)
        self._memory.free(slot.number)

    def _new(self, capacity: int, source: Slot | None, length: int) -> Slot:
        while sum(slot.capacity for slot in self.idle) + capacity > self.room:
            self.drop(next(slot for slot in self.idle if slot is not source))
        slot = Slot(next(self._numbers), capacity)
        self._memory.allocate(slot.number, capacity)
        self.busy.append(slot)
        if source:
            try:
                self._memory.fill(source.number, slot.number, length)
            except BaseException:
                self.drop(slot)
                raise
            slot.tokens = source.tokens[:length]
        return slot
