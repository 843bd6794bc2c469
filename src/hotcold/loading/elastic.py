"""A mixture's cache of experts from step to step: its size, and what outlasts it."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hotcold.backends.cpu import PAGE
from hotcold.formats.packed import PackedFile
from hotcold.loading.hot_experts import HotExperts
from hotcold.loading.state_sizes import StateSizes
from hotcold.model.transformer import Chunk
from hotcold.parts.common.snapshots import REPLAYABLE
from hotcold.system.memory import release_freed_memory
from hotcold.weights.budget import MIB, REQUEST_BYTES, logits_bytes, step_bytes
from hotcold.weights.lending import Loan, needed
from hotcold.weights.tiered import WeightStore

_WORTH_FREEING = 8 * MIB  # by which a step's working memory must fall for the heap to be trimmed
_TASK_TOKENS = 132  # that a thread takes through an expert at once: kTaskTokens in csrc/experts.cpp
# Decoding steps. What the largest of the last so many claimed is not lent, or every long draft
# would unmap experts for the plain steps after it to read again.
_RECENT_STEPS = 256


class ElasticCache:
    def __init__(
        self,
        packed: PackedFile,
        store: WeightStore,
        states: StateSizes,
        threads: int,
        ceiling: int,
        set_aside: int,
        machine_room: Callable[[], int] | None,
    ) -> None:
        """`ceiling` is the most resident memory that the process may have, and `set_aside` the
        part of it that the budget keeps for other things than weights. See also `Loan`."""
        self._config, self._states, self._filler = packed.config, states, store.filler
        self._token_bytes = step_bytes(packed.config, 1)
        experts = (layer.experts.expert for layer in packed.config.layer_specs if layer.experts)
        widest = max(site.inputs + site.outputs for each in experts for site in each.sites)
        self._task_bytes = threads * 3 * 4 * widest  # every thread's scratch, for a token
        self._largest = 0  # bytes of a step, since the heap was trimmed
        self._recent = deque([0], _RECENT_STEPS)  # bytes of each decoding step
        sizes = store.tiers.sizes
        most = min(sizes.experts, store.tiers.slots + set_aside // sizes.slot)
        self._loan = Loan(store.cache, sizes.slot, ceiling, most, machine_room)
        self._filler.has_memory = self._loan.has_memory
        self.hot = HotExperts(packed, store.cache.popularity)
        weakref.finalize(self, self.hot.save)  # which also runs at exit

    @contextmanager
    def beside(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Around a step: experts get all the memory that it leaves, and none that it needs."""
        size = sum(map(self._bytes, chunks))
        if all(map(_decodes, chunks)):
            self._recent.append(size)
        self._trim_heap(size)
        with needed(size):
            self._loan.extend(max(0, max(self._recent) - size))
            self._filler.wake()
            yield
        self.hot.save_if_due()

    def rest(self) -> None:
        """When no step is to follow: experts get all but what the next request claims at once."""
        self._trim_heap(0)
        self._loan.extend(max(REQUEST_BYTES, *self._recent))
        self._filler.wake()

    def close(self) -> None:
        self._filler.stop()
        self.hot.save()

    def _trim_heap(self, size: int) -> None:
        """Before a step of so many bytes."""
        if size + _WORTH_FREEING < self._largest:
            release_freed_memory()
            self._largest = 0
        self._largest = max(self._largest, size)

    def _bytes(self, chunk: Chunk) -> int:
        """The most by which the process grows while this chunk runs."""
        states, tokens = self._states, len(chunk.tokens)
        chunk.state.plan(chunk.tokens, chunk.prompt_length)  # as the step will, to the same effect
        inside = chunk.positions[1:]
        stops = sum(position in inside for position in chunk.state.checkpoints.positions)
        snapshots = states.running + stops * states.snapshot
        kept = states.cache(tokens + PAGE - 1) + snapshots  # it may begin within a page
        working = tokens * self._token_bytes + min(tokens, _TASK_TOKENS) * self._task_bytes
        return working + logits_bytes(self._config, chunk.outputs) + kept


def _decodes(chunk: Chunk) -> bool:
    """Whether it is a generated token, with or without a draft."""
    return chunk.positions.start >= chunk.prompt_length and len(chunk.tokens) <= REPLAYABLE
