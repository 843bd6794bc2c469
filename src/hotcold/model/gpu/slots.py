"""Which sequence and position each slot of the GPU's KV cache holds."""

import itertools
import weakref
from collections.abc import Callable

import numpy as np

from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.model.cache import CacheFull, KVCache


class Slots:
    """Tokens take slots as they come, lowest first, so a cache costs only what it holds."""

    def __init__(self, count: int) -> None:
        self.table = np.zeros((count, 2), np.int32)  # (sequence, position); sequence 0 is free
        self._numbers = itertools.count()

    def new_sequence(self) -> int:
        return 1 + next(self._numbers) % (2**31 - 1)

    def take(self, sequence: int, start: int, count: int) -> np.ndarray:
        self.release(sequence, start)
        free: np.ndarray = np.flatnonzero(self.table[:, 0] == 0)[:count]
        if len(free) < count:
            raise CacheFull(
                f"the GPU's KV cache is full: all sequences together hold {len(self.table)} "
                "tokens at most (kv_tokens)"
            )
        self.table[free, 0], self.table[free, 1] = sequence, np.arange(start, start + count)
        return free

    def release(self, sequence: int, start: int = 0) -> None:
        self.table[(self.table[:, 0] == sequence) & (self.table[:, 1] >= start)] = 0

    def of(self, sequence: int) -> np.ndarray:
        """In the order of their positions."""
        held = np.flatnonzero(self.table[:, 0] == sequence)
        return np.asarray(held[np.argsort(self.table[held, 1])])

    def extent(self) -> int:
        """A number of leading slots that covers all in use. It takes few values, one a graph."""
        used = int(np.flatnonzero(self.table[:, 0]).max(initial=0)) + 1
        step = max(128, 1 << used.bit_length() >> 3)
        return min(len(self.table), used + -used % step)


class PooledCache(KVCache):
    """`layers` has only the layers on the CPU. The others keep this sequence in their pools."""

    def __init__(
        self,
        cpu: Backend,
        config: ModelConfig,
        capacity: int,
        layers: int,
        slots: Slots,
        copy: Callable[[np.ndarray], None],  # of (2, tokens): from some slots to others
    ) -> None:
        super().__init__(cpu, config, capacity, layers)
        self.sequence, self._slots, self._copy = slots.new_sequence(), slots, copy
        weakref.finalize(self, slots.release, self.sequence)

    def truncate(self, length: int) -> None:
        super().truncate(length)
        self._slots.release(self.sequence, len(self.tokens))

    def copy_from(self, source: KVCache, length: int) -> None:
        assert isinstance(source, PooledCache)
        self.truncate(0)
        targets = self._slots.take(self.sequence, 0, length)
        self._copy(np.stack([self._slots.of(source.sequence)[:length], targets]))
        super().copy_from(source, length)
