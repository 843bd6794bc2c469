"""Which sequence and position each slot of the GPU's KV cache holds."""

import itertools
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from hotcold.backends.gpu import OutOfMemory
from hotcold.model.gpu.transfer import PooledCache, Transfer
from hotcold.model.layer import Layer
from hotcold.model.state import CacheFull, SequenceState
from hotcold.model.transfer import Cache, Read
from hotcold.parts.common.operators import Handle
from hotcold.parts.common.snapshots import Snapshots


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

    def list_in_order(self, sequences: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Writes the slots of each of these sequences into `order`, by position. Returns where each
        starts there. A sequence may be named several times, and `order` has the `extent`."""
        starts, end = np.zeros(len(sequences), np.int32), 0
        for sequence in set(sequences.tolist()):
            held = np.flatnonzero(self.table[: len(order), 0] == sequence)
            order[end + self.table[held, 1]] = held
            starts[sequences == sequence], end = end, end + len(held)
        return starts

    def extent(self) -> int:
        """A number of leading slots that covers all in use. It takes few values, one a graph."""
        used = int(np.flatnonzero(self.table[:, 0]).max(initial=0)) + 1
        return min(len(self.table), max(1024, 1 << (used - 1).bit_length()))


class PooledState(SequenceState):
    """`layers` has only the layers on the CPU. The others keep this sequence in their pools.

    Where the GPU lacks the memory to fork or to settle a state, that state forgets its tokens. The
    next step reads them again, and a step can free memory or move to the CPU.
    """

    def __init__(self, owners: Sequence[Layer], capacity: int, transfer: Transfer) -> None:
        super().__init__(owners, capacity)
        self._transfer, self._slots = transfer, transfer.slots
        self.sequence = self._slots.new_sequence()
        weakref.finalize(self, self._slots.release, self.sequence)
        self.on_gpu, self.recurrent = True, Snapshots()
        if transfer.recurrent:
            self.track([self.recurrent])

    def leave_gpu(self, owners: Sequence[Layer]) -> list[int]:
        """Becomes an empty state of these layers, on the CPU. Returns the tokens that it had."""
        tokens, rule = list(self.tokens), self.checkpoints.rule
        self.rewind(0)
        SequenceState.__init__(self, owners, self.capacity)
        self.on_gpu, self.checkpoints.rule = False, rule
        return tokens

    def rewind(self, length: int) -> int:
        reached = super().rewind(length)
        self._slots.release(self.sequence, reached)
        return reached

    def fork(self, length: int, capacity: int | None = None) -> SequenceState:
        other = super().fork(length, capacity)
        if not isinstance(other, PooledState):
            return other
        try:
            if self._transfer.recurrent:
                self.recurrent.share(other.recurrent, len(other.tokens))
            targets = self._slots.take(other.sequence, 0, len(other.tokens))
            self._transfer.copy(np.stack([self._slots.of(self.sequence)[: len(targets)], targets]))
        except OutOfMemory:
            other.rewind(0)
        return other

    def settle(self) -> None:
        try:
            super().settle()
        except OutOfMemory:
            self.rewind(0)

    def caches(self, sliding: bool) -> list[Cache]:
        """The pools keep every position, also of sliding layers."""
        pooled = [PooledCache(self._transfer, self.sequence)] if self.on_gpu and not sliding else []
        return [*super().caches(sliding), *pooled]

    def export_snapshots(self, position: int) -> Iterator[np.ndarray]:
        yield from super().export_snapshots(position)
        if self.on_gpu and (pool := self._transfer.recurrent):
            yield from pool.export(self.recurrent.held[position])

    def read_snapshots(self, read: Read) -> list[Handle]:
        on_cpu, pool = super().read_snapshots(read), self._transfer.recurrent
        return [*on_cpu, pool.read(read)] if self.on_gpu and pool else on_cpu

    def forget_filled(self) -> None:
        super().forget_filled()
        self._slots.release(self.sequence, len(self.tokens))

    def _blank(self, capacity: int) -> SequenceState:
        if not self.on_gpu:
            return super()._blank(capacity)
        return PooledState(self.owners, capacity, self._transfer)
