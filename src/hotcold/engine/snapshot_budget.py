"""Bounds the memory that recurrent layers' snapshots take, over all the slots of a pool."""

from collections.abc import Collection

from hotcold.engine.kv_pool import KVPool, Slot

_SPARED = 3  # checkpoints that a sequence keeps for as long as whole conversations can go instead


def enforce(pool: KVPool, most: int, stepping: Collection[Slot]) -> None:
    """Before a step whose checkpoints have been planned, so that none too many is ever made.

    First it thins out checkpoints, then drops cached conversations, the least recently used
    first. Running sequences lose their last checkpoints only after that.
    """

    def over() -> bool:
        return held(pool) > most

    def thin(slot: Slot, spared: int) -> None:
        while len(slot.state.checkpoints.positions) > spared and over():
            slot.state.shed()

    if not over():
        return
    for slot in (*pool.idle, *pool.busy):
        thin(slot, _SPARED)
    for slot in pool.idle[:]:
        if slot not in stepping and over():
            pool.drop(slot)
    for slot in (*pool.idle, *pool.busy):
        thin(slot, 0)


def held(pool: KVPool) -> int:
    """The snapshots, made or planned, beside the two that the pool counts for each busy slot.
    One that several slots share counts once."""
    checkpoints = (slot.state.checkpoint_snapshots() for slot in (*pool.idle, *pool.busy))
    return len(set().union(*checkpoints, *(slot.state.snapshots() for slot in pool.idle)))
