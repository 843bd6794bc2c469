"""A bounded pool of sequence states. Those that no request is using form the prefix cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hotcold.loading.state_sizes import Memory
from hotcold.model.state import SequenceState
from hotcold.weights.lending import needed

MOST_IDLE = 32  # conversations in the prefix cache
LEAST_COPY = 16  # tokens: a shorter prefix does not justify holding on to its slot
_BLOCK = 128  # tokens


@dataclass(eq=False)
class Slot:
    state: SequenceState  # which may keep fewer tokens than it is asked to
    capacity: int  # tokens that the pool has room for; the state may have addresses for more
    owner: object = None  # the request that used it last
    prompt_length: int = 0  # of that request
    pending: list[int] = field(default_factory=list)  # to prefill when the engine is idle

    @property
    def tokens(self) -> list[int]:
        return self.state.tokens


class Keeper(Protocol):
    """Keeps a copy of what slots hold, elsewhere."""

    def note(self, slot: Slot, length: int, finished: bool) -> None:
        """The slot's first `length` tokens are as prefill would write them. `finished` says that
        they end a prompt or a reply."""

    def before_loss(self, slot: Slot, length: int, urgent: bool = True) -> None:
        """The slot is about to keep only `length` tokens. Unless `urgent`, another has the rest."""


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their common beginning. Whole blocks are compared first, since a loop in Python over
    every cached conversation would hold up the next step."""
    most, start = min(len(first), len(second)), 0
    while start < most and first[start : start + _BLOCK] == second[start : start + _BLOCK]:
        start += _BLOCK
    return next((i for i in range(start, most) if first[i] != second[i]), most)


class KVPool:
    """The capacities of all slots never add up to more than `size` tokens, nor than its memory."""

    def __init__(
        self,
        new_state: Callable[[int], SequenceState],
        size: int,
        keep_replies: bool,
        memory: Memory,
        reserved: int = 0,
    ) -> None:
        """`keep_replies` says that what decoding wrote may stand for what prefill would.

        Each state gets addresses for `reserved` tokens, which take no memory until they are
        written, so that its slot grows that far without a copy.
        """
        self.size, self.keep_replies, self.most_idle = size, keep_replies, MOST_IDLE
        self.memory = memory
        self.loans: list[int] = []  # the capacities of states that run outside it
        self.busy: list[Slot] = []
        self.idle: list[Slot] = []  # the least recently used first
        self.keeper: Keeper | None = None
        self._new_state, self._reserved = new_state, reserved

    @property
    def room(self) -> int:
        """Tokens that are free, or that eviction would free."""
        return self.size - sum(slot.capacity for slot in self.busy)

    def fits(self, capacity: int, without: Collection[Slot | None] = ()) -> bool:
        """Whether there is room for one more busy slot, if these and all idle ones went."""
        busy = [slot.capacity for slot in self.busy if slot not in without]
        return self._holds([*busy, capacity], idle=[])

    def lend(self, capacity: int) -> None:
        """Sets aside what a busy slot would take, for which there must be room."""
        self._evict_for(capacity)
        self.loans.append(capacity)

    def find(self, prefix: Sequence[int]) -> tuple[Slot | None, int]:
        """The slot that can give most of `prefix` as prefill would write it, and how much."""
        best, most = None, 0
        for slot in (*reversed(self.idle), *self.busy):
            if (length := slot.state.reach(self._shared(slot, prefix))) > most:
                best, most = slot, length
        return best, most

    def claim(self, prefix: Sequence[int], capacity: int) -> Slot:
        """A slot of at least `capacity`, for which there must be room, with what is known of
        `prefix`."""
        source, length = self.find(prefix)
        shared = max((self._shared(slot, prefix) for slot in (*self.idle, *self.busy)), default=0)
        slot = self._claim(source, length, capacity)
        if shared >= length + LEAST_COPY:  # two prompts part here, and a third may too
            slot.state.mark(shared)
        return slot

    def exact_length(self, slot: Slot) -> int:
        """How many of its tokens are as prefill would write them."""
        decoded = slot in self.busy and not self.keep_replies
        return min(len(slot.tokens), slot.prompt_length) if decoded else len(slot.tokens)

    def _shared(self, slot: Slot, prefix: Sequence[int]) -> int:
        return min(shared_length(slot.tokens, prefix), self.exact_length(slot))

    def _claim(self, source: Slot | None, length: int, capacity: int) -> Slot:
        # The new conversation will need a place in the prefix cache.
        displaced = self.idle[0] if len(self.idle) >= self.most_idle else None
        if source and source in self.idle:
            # If the source's whole prompt recurs, its conversation has moved on to this request.
            spent = length >= source.prompt_length - 1 or source is displaced
            crowded = not self._holds([*_capacities(self.busy), capacity], [source.capacity])
            if not self.fits(source.capacity):  # it cannot run, and leaves no room for a copy
                return self._new(capacity, None, 0)
            if spent or crowded:
                self._rewind(source, length)
                self.grow(source, capacity)
                self._wake(source)
                return source
        if displaced:
            self.drop(displaced)
        return self._new(capacity, source if length >= LEAST_COPY else None, length)

    def grow(self, slot: Slot, capacity: int) -> None:
        """Lets a slot run with at least this capacity, for which there must be room."""
        capacity = max(capacity, slot.capacity)
        self._evict_for(capacity, replaced=slot)
        if capacity > slot.state.capacity:
            with needed(self.memory.cache(len(slot.tokens))):
                slot.state.grow(capacity)
        slot.capacity = capacity

    def release(self, slot: Slot) -> None:
        """Leaves a busy slot to the prefix cache."""
        if not self.keep_replies:
            self._rewind(slot, slot.prompt_length)
        self._rest(slot)

    def expect(self, owner: object, tokens: Sequence[int]) -> None:
        """Says how the next prompt of a conversation will begin. If the prefix cache still has
        its slot, the tokens that the slot lacks become pending."""
        slot = next((slot for slot in self.idle if slot.owner is owner), None)
        if slot is None:
            return
        self._rewind(slot, shared_length(slot.tokens, tokens))
        if self.fits(max(len(tokens), slot.capacity)):
            self.grow(slot, len(tokens))
        self._wake(slot)
        slot.pending = list(tokens[len(slot.tokens) : slot.capacity])
        self._rest(slot)

    def drop(self, slot: Slot, superseded: bool = False) -> None:
        if self.keeper:
            self.keeper.before_loss(slot, 0, urgent=not superseded)
        (self.busy if slot in self.busy else self.idle).remove(slot)
        slot.state.rewind(0)  # a GPU gets its memory back now, whoever still refers to the state

    def drop_idle(self) -> None:
        while self.idle:
            self.drop(self.idle[0])

    def _rewind(self, slot: Slot, length: int) -> None:
        if self.keeper:
            self.keeper.before_loss(slot, slot.state.reach(length))
        slot.state.rewind(length)

    def _wake(self, slot: Slot) -> None:
        slot.pending = []
        self.idle.remove(slot)
        self.busy.append(slot)

    def _rest(self, slot: Slot) -> None:
        slot.prompt_length = min(slot.prompt_length, len(slot.tokens))
        if not slot.tokens and not slot.pending:
            self.drop(slot)
            return
        for other in self.idle[:]:
            if shared_length(other.tokens, slot.tokens) >= other.prompt_length:
                self.drop(other, superseded=True)
        slot.state.settle()
        self.busy.remove(slot)
        self.idle.append(slot)
        if self.keeper:
            self.keeper.note(slot, len(slot.tokens), finished=True)
        while len(self.idle) > self.most_idle:
            self.drop(self.idle[0])

    def _holds(self, busy: Sequence[int], idle: Sequence[int]) -> bool:
        """Whether slots of these capacities fit together."""
        total, cache, running = self.memory
        busy = [*busy, *self.loans]
        taken = sum(map(cache, (*busy, *idle))) + running * len(busy)
        return taken <= total and sum(busy) + sum(idle) <= self.size

    def _evict_for(
        self, capacity: int, replaced: Slot | None = None, spared: Slot | None = None
    ) -> None:
        """Makes room for a busy slot, which may take the place of another."""
        busy = [*_capacities(self.busy, replaced), capacity]
        while not self._holds(busy, _capacities(self.idle, replaced)):
            self.drop(next(slot for slot in self.idle if slot not in (replaced, spared)))

    def _new(self, capacity: int, source: Slot | None, length: int) -> Slot:
        """A busy slot, with the first `length` tokens of any `source`."""
        self._evict_for(capacity, spared=source)
        addresses = max(capacity, self._reserved)
        with needed(self.memory.cache(length)):
            state = source.state.fork(length, addresses) if source else self._new_state(addresses)
        self.busy.append(Slot(state, capacity))
        return self.busy[-1]


def _capacities(slots: Sequence[Slot], but: Slot | None = None) -> list[int]:
    return [slot.capacity for slot in slots if slot is not but]
