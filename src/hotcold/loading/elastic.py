"""A mixture's cache of experts from step to step: its size, and what outlasts it."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hotcold.backends.cpu import PAGE
from hotcold.formats.packed import PackedFile
from hotcold.loading.hot_experts import HotExperts
from hotcold.loading.state_sizes import StateSizes
from hotcold.model.checkpoints import MOST_CHECKPOINTS
from hotcold.model.transformer import Chunk
from hotcold.system.memory import release_freed_memory
from hotcold.weights.budget import MIB, logits_bytes, step_bytes
from hotcold.weights.lending import Loan, needed
from hotcold.weights.tiered import WeightStore

_WORTH_FREEING = 8 * MIB  # by which a step's working memory must fall for the heap to be trimmed
_TASK_TOKENS = 132  # that a thread takes through an expert at once: kTaskTokens in csrc/experts.cpp


class ElasticCache:
    def __init__(
        self,
        packed: PackedFile,
        store: WeightStore,
        states: StateSizes,
        threads: int,
        ceiling: int,
        set_aside: int,
    ) -> None:
        """`ceiling` is the most resident memory that the process may have, and `set_aside` the
        part of it that the budget keeps for other things than weights."""
        self._config, self._states, self._filler = packed.config, states, store.filler
        self._token_bytes = step_bytes(packed.config, 1)
        experts = (layer.experts.expert for layer in packed.config.layer_specs if layer.experts)
        widest = max(site.inputs + site.outputs for each in experts for site in each.sites)
        self._task_bytes = threads * 3 * 4 * widest  # every thread's scratch, for a token
        self._largest = 0  # bytes of a step, since the heap was trimmed
        sizes = store.tiers.sizes
        most = min(sizes.experts, store.tiers.slots + set_aside // sizes.slot)
        self._loan = Loan(store.cache, sizes.slot, ceiling, most)
        self.hot = HotExperts(packed, store.cache.popularity)
        weakref.finalize(self, self.hot.save)  # which also runs at exit

    @contextmanager
    def beside(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Around a step: experts get all the memory that it leaves, and none that it needs."""
        size = sum(map(self._bytes, chunks))
        if size + _WORTH_FREEING < self._largest:
            release_freed_memory()
            self._largest = 0
        self._largest = max(self._largest, size)
        with needed(size):
            self._loan.extend()
            self._filler.wake()
            yield
        self.hot.save_if_due()

    def close(self) -> None:
        self._filler.stop()
        self.hot.save()

    def _bytes(self, chunk: Chunk) -> int:
        """The most by which the process grows while this chunk runs."""
        states, tokens = self._states, len(chunk.tokens)
        snapshots = states.running + min(tokens, MOST_CHECKPOINTS) * states.snapshot
        kept = states.cache(tokens + PAGE - 1) + snapshots  # it may begin within a page
        working = tokens * self._token_bytes + min(tokens, _TASK_TOKENS) * self._task_bytes
        return working + logits_bytes(self._config, chunk.outputs) + kept
