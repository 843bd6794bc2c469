"""Which files a sequence should have on disk."""

from collections.abc import Iterator
from typing import NamedTuple

from hotcold.engine.prompt_cache.blocks import SNAPSHOTS, Block, Blocks, Kind, Piece
from hotcold.model.state import SequenceState

# A snapshot is as large as the keys and values of thousands of tokens, so few are stored.
_FIRST_SNAPSHOT = 128  # tokens, before which none repays its size
_LEAST_GAP, _MOST_GAP = 512, 2048  # tokens between regular ones; the gaps double from the start
_LAST_MARKS = 3  # the ends of the last message, of the prompt, and of the reply


class Wanted(NamedTuple):
    piece: Piece
    stored: bool
    replaces: tuple[Piece, ...] = ()  # shorter ones


def wanted(blocks: Blocks, state: SequenceState, length: int, finished: bool) -> Iterator[Wanted]:
    """For the first `length` tokens, in such an order that none needs a later one. `finished` says
    that these end a prompt or a reply."""
    snapshots = _Snapshots(state, length, finished)
    for block in blocks.of(state.tokens[:length]):
        for kind in (Kind.KEYS, Kind.WINDOW) if state.window else (Kind.KEYS,):
            if match := block.best(kind, whole=True):
                yield Wanted(match.piece, stored=True)
            else:
                yield Wanted(block.piece(kind), False, tuple(block.beginnings([kind])))
        yield from snapshots.of(block)


class _Snapshots:
    """Those at the ends of earlier turns are left out, so that they are the first files to go."""

    def __init__(self, state: SequenceState, length: int, finished: bool) -> None:
        checkpoints = state.checkpoints
        self._held = {
            position
            for position in checkpoints.positions
            if _FIRST_SNAPSHOT <= position <= length and state.has_snapshot(position)
        }
        marks = sorted(position for position in self._held if checkpoints.positions[position])
        self._shared = {*marks[:1], *checkpoints.partings}  # the first ends the system prompt
        self._latest = {*marks[-_LAST_MARKS:], max(self._held, default=0)} if finished else set()
        self._last = 0  # of those so far that later turns will want too

    def of(self, block: Block) -> Iterator[Wanted]:
        stored = {piece.positions.stop: piece for piece in block.beginnings(SNAPSHOTS)}
        held = (position for position in self._held if position - 1 in block.positions)
        for position in sorted({*stored, *held}):
            piece = stored.get(position)
            shared = position in self._shared or (piece is not None and piece.kind == Kind.SHARED)
            regular = position - self._last >= min(max(self._last, _LEAST_GAP), _MOST_GAP)
            if shared or regular:
                self._last = position
            if shared or regular or position in self._latest:
                kind = Kind.SHARED if shared else Kind.SNAPSHOT
                yield Wanted(piece or block.piece(kind, position), stored=piece is not None)
