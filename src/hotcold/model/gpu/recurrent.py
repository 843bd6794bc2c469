"""The snapshots of all recurrent layers on a GPU.

To the rest of the engine these layers are one, with one `Snapshots` for each sequence. The GPU has
slots for a few snapshots. Others, such as checkpoints, move to the host when their slot is needed.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hotcold.backends.gpu import KEPT_TOKENS
from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.device import Device
from hotcold.model.gpu.slots import PooledState
from hotcold.model.transfer import Read, read_floats
from hotcold.parts.common.batch import Span
from hotcold.parts.common.operators import Handle
from hotcold.parts.common.snapshots import REPLAYABLE


@dataclass(eq=False)
class Snapshot:
    slot: int | None = None
    on_host: list[np.ndarray] | None = None  # by layer
    last_used: int = 0


class Plan:
    """By token of a step: the snapshot that it starts from, and the one to fill after it."""

    def __init__(self, tokens: int) -> None:
        self.before: dict[int, Snapshot | None] = {}  # only where a piece of a sequence starts
        self.after: dict[int, Snapshot] = {}
        self.starts: set[int] = set()  # where a sequence does
        self.kept = np.full(tokens, -1)

    def piece(self, first: int, before: Snapshot | None, part: slice) -> Snapshot:
        """A `Recur` that only notes what is to run."""
        self.before[first + part.start] = before
        return self.after.setdefault(first + part.stop - 1, Snapshot())


class RecurrentPool:
    def __init__(self, device: Device, layers: Sequence[Handle]) -> None:
        """`layers` has what the GPU's `load_recurrence` gave."""
        self._device, self._layers, self.slots = device, layers, len(layers[0].states)
        self._holders: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()
        self._replayable: weakref.WeakSet[PooledState] = weakref.WeakSet()
        self._clock = itertools.count()

    def thin_checkpoints(self, spans: Sequence[Span], states: Sequence[PooledState]) -> None:
        """Gives up the earliest periodic ones of a step, until its snapshots fit the slots. It
        would otherwise be cut into parts, and the cold experts would cross for each."""
        passed = [
            (state.checkpoints.positions, position, marked)
            for (rows, start), state in zip(spans, states, strict=True)
            for position, marked in sorted(state.checkpoints.positions.items())
            if start < position < start + rows.stop - rows.start
        ]
        excess = max(0, 2 * len(spans) + len(passed) - self.slots)
        for positions, position, _ in [each for each in passed if not each[2]][:excess]:
            del positions[position]

    def plan(self, spans: Sequence[Span], states: Sequence[PooledState]) -> Plan:
        for state in list(self._replayable):  # this step overwrites the inputs that they kept
            state.recurrent.settle(len(state.tokens))
        self._replayable.clear()
        plan, kept = Plan(spans[-1].rows.stop), 0
        for (rows, start), state in zip(spans, states, strict=True):
            count, replay = rows.stop - rows.start, None
            if 1 < count <= min(REPLAYABLE, KEPT_TOKENS - kept):
                plan.kept[rows], replay = range(kept, kept + count), partial(self._replay, kept)
                kept += count
                self._replayable.add(state)
            plan.starts.add(rows.start)
            state.recurrent.advance(start, count, partial(plan.piece, rows.start), replay)
        return plan

    def parts(self, plan: Plan, most_tokens: int) -> Iterator[slice]:
        """Cuts a step so that each part's snapshots fit the slots."""
        first, needed, tokens = 0, 0, len(plan.kept)
        for token in range(tokens):
            starts = token in plan.starts
            # A slot for the snapshot after it, and one for that from which a sequence starts.
            if token - first == most_tokens or needed + (2 if starts else 1) > self.slots:
                if token not in plan.before:
                    plan.before[token] = plan.after[token - 1] = Snapshot()
                yield slice(first, token)
                first, needed = token, 0
            if starts or token == first:
                needed += 1
            if token in plan.after:
                needed += 1
        yield slice(first, tokens)

    def fill_table(self, plan: Plan, part: slice, table: np.ndarray) -> None:
        """Gives the part's snapshots their slots. `table` has the part's own rows."""
        tokens = range(part.start, part.stop)
        firsts = [token for token in tokens if token in plan.starts or token == part.start]
        read = [found for token in firsts if (found := plan.before[token])]
        self._place([*read, *(plan.after[token] for token in tokens if token in plan.after)])
        for first, end in itertools.pairwise([*firsts, part.stop]):
            run, before = table[first - part.start : end - part.start], plan.before.pop(first)
            run[:, columns.FIRST] = first - part.start
            run[:, columns.BEFORE] = before.slot if before else -1
        for token in plan.after.keys() & tokens:
            table[token - part.start, columns.AFTER] = plan.after.pop(token).slot
        table[: len(tokens), columns.KEPT] = plan.kept[part]

    def export(self, snapshot: Snapshot) -> Iterator[np.ndarray]:
        """By layer."""
        if snapshot.on_host is not None:
            yield from snapshot.on_host
            return
        for layer in self._layers:
            with self._device.working():
                values = self._device.download(layer.states[snapshot.slot])
            yield values

    def read(self, read: Read) -> Snapshot:
        """From what `export` gave. It stays on the host until a step needs it."""
        return Snapshot(on_host=[read_floats(read, one.states.shape[1]) for one in self._layers])

    def _replay(self, first: int, before: Snapshot | None, part: slice) -> Snapshot:
        after, table = Snapshot(), columns.blank(part.stop)
        with self._device.working():
            self._place([before, after] if before else [after])
            table[:, columns.FIRST], table[:, columns.BEFORE] = 0, before.slot if before else -1
            table[-1, columns.AFTER] = after.slot
            on_device = self._device.upload(table)
            for layer in self._layers:
                layer.replay(first, on_device)
        return after

    def _place(self, snapshots: Sequence[Snapshot]) -> None:
        for snapshot in snapshots:
            snapshot.last_used = next(self._clock)
        for snapshot in snapshots:
            if snapshot.slot is None:
                slot = self._free_slot()
                for layer, values in zip(self._layers, snapshot.on_host or (), strict=False):
                    self._device.upload(values, layer.states[slot])
                snapshot.slot, self._holders[slot] = slot, snapshot

    def _free_slot(self) -> int:
        holders = dict(self._holders)
        if free := set(range(self.slots)) - holders.keys():
            return min(free)
        slot = min(holders, key=lambda slot: holders[slot].last_used)
        if holders[slot].on_host is None:
            holders[slot].on_host = [
                self._device.download(one.states[slot]) for one in self._layers
            ]
        holders[slot].slot = None
        del self._holders[slot]
        return slot
