"""Finds the longest stored prefix of a prompt, and reads it into a state, a file at a time."""

from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

from hotcold.engine.kv_pool import LEAST_COPY, shared_length
from hotcold.engine.prompt_cache.blocks import BLOCK, SNAPSHOTS, Block, Blocks, Kind, Match, Piece
from hotcold.engine.prompt_cache.folder import discard
from hotcold.engine.scheduler import Restore
from hotcold.errors import Error
from hotcold.formats import frames
from hotcold.model.state import SequenceState
from hotcold.parts.common.operators import Handle


class _Route(NamedTuple):
    """The files that bring a state to a position."""

    end: int
    caches: list[Piece]
    window_start: int  # the first position of the sliding layers' pieces
    snapshot: Piece | None


class Restorer:
    def __init__(
        self,
        blocks: Blocks,
        snapshot_bytes: int,
        usable: Callable[[], bool],
        count: Callable[[int], None],  # of the tokens that a restore has added
    ) -> None:
        self._blocks, self._snapshot_bytes = blocks, snapshot_bytes
        self._usable, self._count = usable, count

    def begin(self, state: SequenceState, prefix: Sequence[int]) -> Restore | None:
        """None unless the disk has more of `prefix` than the state. The state keeps its tokens
        until the restore ends, also if that is closed early, and must not run meanwhile."""
        if len(prefix) < len(state.tokens) + LEAST_COPY or not self._usable():
            return None
        route = self._find(state, prefix, ignored=())
        return self._restore(state, prefix, route) if route else None

    def _find(
        self, state: SequenceState, prefix: Sequence[int], ignored: Collection[str]
    ) -> _Route | None:
        held, window = len(state.tokens), state.window
        keys: list[Piece] = []
        windows: dict[int, Match | None] = {}  # by the number of the block
        ends: dict[int, Piece | None] = {}  # the positions to try, with their snapshots
        shared, first = 0, max(0, held - window) // BLOCK
        for block in islice(self._blocks.of(prefix, ignored), first, None):
            if not (match := block.best(Kind.KEYS)):
                break
            shared = end = match.end
            if shared > held:
                keys.append(match.piece)
            if window:
                sliding = windows[block.positions.start // BLOCK] = block.best(Kind.WINDOW)
                end = min(end, sliding.end if sliding else 0)
            ends |= self._ends_in(block, end)
            if shared < block.positions.stop:
                break
        route = _longest(held, keys, ends, windows, window)
        if self._snapshot_bytes and shared >= (route.end if route else held) + LEAST_COPY:
            state.mark(shared)  # two prompts part here, and a third may too
        return route

    def _ends_in(self, block: Block, end: int) -> dict[int, Piece | None]:
        if not self._snapshot_bytes:
            return {end: None}
        return {p.positions.stop: p for p in block.beginnings(SNAPSHOTS) if p.positions.stop <= end}

    def _restore(
        self, state: SequenceState, prefix: Sequence[int], route: _Route | None
    ) -> Restore:
        """After a file that fails, it takes the longest route without that one."""
        held = len(state.tokens)
        filled: list[tuple[Piece, int]] = []  # in order, each up to a position
        failed: set[str] = set()  # a read-only disk still lists them
        try:
            while route and self._usable():
                needed = [(piece, min(piece.positions.stop, route.end)) for piece in route.caches]
                del filled[shared_length(filled, needed) :]
                try:
                    if len(filled) < len(needed):
                        piece, end = needed[len(filled)]
                        self._fill(state, piece, end)
                        filled.append((piece, end))
                    else:
                        snapshots = []
                        if route.snapshot:
                            snapshots = self._read_snapshots(state, piece := route.snapshot)
                        state.resume(prefix[: route.end], snapshots, route.window_start)
                        self._count(route.end - held)
                        return
                except OSError as error:
                    failed.add(piece.name)
                    if frames.is_damage(error):
                        self._discard_from(piece, prefix)
                    route = self._find(state, prefix, failed)
                except (Error, MemoryError):  # there is no memory for it, as on a full GPU
                    return
                yield
        finally:
            state.forget_filled()

    def _fill(self, state: SequenceState, piece: Piece, end: int) -> None:
        caches, stored = state.caches(sliding=piece.kind == Kind.WINDOW), piece.positions
        size = sum(cache.nbytes(stored) for cache in caches)
        reader = frames.Reader(piece.path, piece.name, size, self._blocks.buffer)
        for cache in caches:
            cache.fill(stored, range(max(stored.start, len(state.tokens)), end), reader.read)

    def _read_snapshots(self, state: SequenceState, piece: Piece) -> list[Handle]:
        reader = frames.Reader(piece.path, piece.name, self._snapshot_bytes, self._blocks.buffer)
        return state.read_snapshots(reader.read)

    def _discard_from(self, damaged: Piece, prefix: Sequence[int]) -> None:
        """The later files go too. They may be damaged as well, which nobody would find out in time
        to replace them, and their tokens are about to be run anyway."""
        discard(damaged.path)
        first = damaged.start // BLOCK + (0 if damaged.kind == Kind.KEYS else 1)
        for block in islice(self._blocks.of(prefix), first, None):
            # A prefix lacks its prompt's last token, which the last block's files have.
            longer = (block.best(kind, whole=True) for kind in (Kind.KEYS, Kind.WINDOW))
            for piece in [*(m.piece for m in longer if m), *block.beginnings(list(Kind))]:
                discard(piece.path)


def _longest(
    held: int,
    keys: list[Piece],
    ends: dict[int, Piece | None],
    windows: dict[int, Match | None],
    window: int,
) -> _Route | None:
    """To the last of the `ends` whose window is stored, if that is well beyond the tokens held."""
    for end in sorted((end for end in ends if end >= held + LEAST_COPY), reverse=True):
        caches, first = [piece for piece in keys if piece.start < end], max(0, end - window)
        numbers = range(first // BLOCK, -(-end // BLOCK)) if window else range(0)
        sliding = [
            match.piece
            for number in numbers
            if (match := windows[number]) and match.end >= min(end, (number + 1) * BLOCK)
        ]
        if len(sliding) == len(numbers):
            return _Route(end, caches + sliding, numbers.start * BLOCK, ends[end])
    return None
