"""Bounds the memory that recurrent layers' snapshots take, over all the slots of a pool."""

from typing import cast

from hotcold.engine.kv_pool import KVPool, Slot
from hotcold.engine.loaded import LoadedModel
from hotcold.machine import memory_bytes
from hotcold.model.state import SequenceState

_MEMORY_SHARE = 1 / 16  # of the machine's
_LEAST, _MOST = 6, 512  # snapshots
_WORKING = 2  # snapshots of a running sequence: before its last step, and after
_SPARED = 3  # checkpoints that a sequence keeps for as long as whole conversations can go instead


class SnapshotBudget:
    def __init__(self, model: LoadedModel, most: int | None = None) -> None:
        """`most` leaves out those that running sequences cannot do without."""
        fitting = int(_MEMORY_SHARE * (memory_bytes() or 0)) // model.config.snapshot_bytes
        self.most = most or min(max(fitting, _LEAST), _MOST)

    def enforce(self, pool: KVPool) -> None:
        """First it thins out checkpoints, then drops cached conversations, the least recently used
        first. Running sequences lose their last checkpoints only after that."""

        def over() -> bool:
            return held(pool) > self.most + _WORKING * len(pool.busy)

        def thin(slot: Slot, spared: int) -> None:
            state = cast(SequenceState, slot.state)
            while len(state.checkpoints.positions) > spared and over():
                state.shed()

        if not over():
            return
        for slot in (*pool.idle, *pool.busy):
            thin(slot, _SPARED)
        while pool.idle and over():
            pool.drop(pool.idle[0])
        for slot in pool.busy:
            thin(slot, 0)


def held(pool: KVPool) -> int:
    """The number of snapshots. One that several slots share counts once."""
    states = (cast(SequenceState, slot.state) for slot in (*pool.idle, *pool.busy))
    return len(set().union(*(state.snapshots() for state in states)))
