"""Writes what the pool's slots hold and the disk lacks, a file at a time.

It runs on the engine's thread, between steps. So it reads a state in place, keeps none alive, and
takes no core from the kernels.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from hotcold.engine.kv_pool import LEAST_COPY, Slot
from hotcold.engine.prompt_cache.blocks import BLOCK, SNAPSHOTS, Blocks, Kind, Piece
from hotcold.engine.prompt_cache.folder import Folder, cause, discard, touch
from hotcold.engine.prompt_cache.wanted import Wanted, wanted
from hotcold.errors import Error
from hotcold.formats import frames
from hotcold.model.state import SequenceState
from hotcold.model.windows import RECENT

LEAST_STORED = 256  # tokens: a shorter sequence is soon read again
_PATIENT_WAIT, _URGENT_WAIT = 0.01, 2  # seconds, for another writer
_RANK = 1000  # nanoseconds by which each of a sequence's files counts as older than the one before
_log = logging.getLogger("hotcold")


@dataclass
class _Backlog:
    length: int = 0  # tokens to store
    finished: bool = False  # whether they end a prompt or a reply
    changed: bool = False  # since `missing` was listed
    failed: bool = False  # it then waits for its prompt's or its reply's end
    waited: float = 0  # seconds on end, for another writer
    tokens: list[int] = field(default_factory=list)  # for which `missing` was listed
    missing: deque[tuple[Wanted, int]] = field(default_factory=deque)  # with their times of use
    stored: set[Path] = field(default_factory=set)  # which must not make room for those


class Saver:
    """A `Keeper` of the pool. None of its methods fails."""

    def __init__(
        self,
        blocks: Blocks,
        folder: Folder,
        snapshot_bytes: int,
        usable: Callable[[], bool],
        count: Callable[[int], None],  # of the bytes written
    ) -> None:
        self._blocks, self._folder, self._snapshot_bytes = blocks, folder, snapshot_bytes
        self._usable, self._count = usable, count
        self._backlogs: dict[Slot, _Backlog] = {}
        self._behind: dict[Slot, None] = {}  # those with work to do, the first in line first
        self._told: set[str] = set()

    @property
    def behind(self) -> bool:
        return bool(self._behind)

    def note(self, slot: Slot, length: int, finished: bool) -> None:
        backlog = self._backlogs.setdefault(slot, _Backlog())
        if not finished:  # a shorter block would soon be written again
            length -= length % BLOCK
        if length >= LEAST_STORED and (finished or length > backlog.length and not backlog.failed):
            backlog.length, backlog.finished = length, finished
            backlog.changed, backlog.failed = True, False
            self._behind[slot] = None

    def before_loss(self, slot: Slot, length: int, urgent: bool = True) -> None:
        if not (backlog := self._backlogs.get(slot)):
            return
        if urgent and backlog.length >= length + LEAST_COPY:
            self._catch_up(slot, backlog.length)
        if not length:
            del self._backlogs[slot]
            self._behind.pop(slot, None)
        elif length < backlog.length:
            backlog.length, backlog.changed = length, True
            backlog.missing.clear()

    def before_sliding(self, slot: Slot) -> None:
        """After a step, since the pages that have left their windows are about to be freed."""
        window = slot.state.window
        if window and (end := len(slot.tokens) - RECENT - window + 1) > 0:
            self._catch_up(slot, end)

    def write_one(self) -> None:
        slot = next(iter(self._behind))
        self._advance(slot, self._backlogs[slot].length, urgent=False)

    def write_all(self) -> None:
        for slot in list(self._behind):
            self._catch_up(slot, self._backlogs[slot].length)
        self._backlogs.clear()

    def _catch_up(self, slot: Slot, end: int) -> None:
        while slot in self._behind and self._advance(slot, end, urgent=True):
            pass

    def _advance(self, slot: Slot, end: int, urgent: bool) -> bool:
        """Writes a slot's next file, if that starts before `end`. False if it does not."""
        backlog, state = self._backlogs[slot], slot.state
        try:
            if not self._usable():
                backlog.failed = True
            elif backlog.missing:
                if backlog.missing[0][0].piece.start >= end:
                    return False
                backlog.failed = not self._write(state, backlog, urgent)
                backlog.missing.popleft()
            elif backlog.changed:
                self._list_missing(state, backlog)
        except (OSError, Error, MemoryError) as error:
            backlog.waited += _PATIENT_WAIT
            if urgent or not isinstance(error, TimeoutError) or backlog.waited > _URGENT_WAIT:
                backlog.failed = True
                self._tell(cause(error))
        else:
            backlog.waited = 0
        if backlog.failed:
            backlog.missing.clear()
        if backlog.failed or not (backlog.missing or backlog.changed):
            backlog.tokens, backlog.stored = [], set()
            del self._behind[slot]
        return True

    def _list_missing(self, state: SequenceState, backlog: _Backlog) -> None:
        """Also marks the stored files as used, so that a sequence loses its end first."""
        backlog.tokens, backlog.stored = state.tokens[: backlog.length], set()
        backlog.changed, used = False, time.time_ns()
        for each in wanted(self._blocks, state, len(backlog.tokens), backlog.finished):
            used -= _RANK
            if each.stored:
                touch(each.piece.path, used)
                backlog.stored.add(each.piece.path)
            else:
                backlog.missing.append((each, used))

    def _write(self, state: SequenceState, backlog: _Backlog, urgent: bool) -> bool:
        """False if the limit has no room for it."""
        (piece, _, replaced), used = backlog.missing[0]
        end = piece.positions.stop
        # A state that lacks memory forgets its tokens by itself.
        if state.tokens[:end] != backlog.tokens[:end] or not _holds(state, piece):
            return True
        if not piece.path.exists():  # as when another slot has the same beginning
            size, body = self._contents(state, piece)
            size = frames.file_bytes(size)

            def write(path: Path) -> None:
                frames.write(path, piece.name, piece.tokens, body, self._blocks.buffer)

            spared = backlog.stored | {shorter.path for shorter in replaced}
            wait = _URGENT_WAIT if urgent else _PATIENT_WAIT
            if not self._folder.add(piece.path, size, write, spared, wait):
                if not spared:
                    self._tell(f"its limit is too small for one file of {size:,} bytes")
                return False
            self._count(size)
        touch(piece.path, used)
        backlog.stored.add(piece.path)
        for shorter in replaced:
            discard(shorter.path)
        return True

    def _contents(self, state: SequenceState, piece: Piece) -> tuple[int, Iterable[np.ndarray]]:
        """Its size in bytes, and arrays that are made only as they are needed."""
        stored = piece.positions
        if piece.kind in SNAPSHOTS:
            return self._snapshot_bytes, state.export_snapshots(stored.stop)
        caches = state.caches(sliding=piece.kind == Kind.WINDOW)
        arrays = chain.from_iterable(cache.export(stored) for cache in caches)
        return sum(cache.nbytes(stored) for cache in caches), arrays

    def _tell(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            _log.warning("Prompts are not being stored in %s: %s", self._folder.path, reason)


def _holds(state: SequenceState, piece: Piece) -> bool:
    if piece.kind in SNAPSHOTS:
        return state.has_snapshot(piece.positions.stop)
    return piece.kind == Kind.KEYS or state.has_window(piece.positions)
