"""The names of the files that hold a sequence, which follow from its tokens.

The tokens are cut into blocks. A block's folder is named by a digest of all tokens before it and of
the model's identity. So sequences share the files of their common beginning, and a folder holds
every way in which they go on from there. Finding a prefix takes no index.
"""

import hashlib
import os
import zlib
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import PAGE
from hotcold.engine.kv_pool import shared_length
from hotcold.engine.prompt_cache.folder import discard
from hotcold.formats import frames

BLOCK = 8 * PAGE  # tokens
_TOKEN = 4  # bytes
_HINT = 4  # characters in a name for each page
_MOST_COMPARED = 8  # of the files that part from a block on one page


class Kind(StrEnum):
    KEYS = "keys"  # and values, of the layers that see all positions
    WINDOW = "window"  # those of the sliding layers, which only the last few blocks need
    SNAPSHOT = "snapshot"  # of the recurrent layers, after the last token
    SHARED = "shared"  # a snapshot from which other conversations are likely to go on


SNAPSHOTS = (Kind.SNAPSHOT, Kind.SHARED)


@dataclass(frozen=True)
class Piece:
    """One file, which may not exist. It is of a block's tokens, or of the first of them."""

    folder: Path
    start: int  # the block's position
    tokens: bytes  # int32
    kind: Kind

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.tokens) // _TOKEN)

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.folder.name.encode() + self.tokens, digest_size=16).hexdigest()

    @cached_property
    def name(self) -> str:
        """It begins with a hint at each page, so files that share more tokens share more of it."""
        ends = range(PAGE * _TOKEN, len(self.tokens) + 1, PAGE * _TOKEN)
        hints = "".join(f"{zlib.crc32(self.tokens[:end]):08x}"[:_HINT] for end in ends)
        return f"{hints}-{self.digest}-{len(self.positions)}.{self.kind}"

    @cached_property
    def path(self) -> Path:
        return self.folder / self.name


class Match(NamedTuple):
    piece: Piece
    end: int  # the position up to which it has the block's tokens


class Block:
    """What is stored for one block of a sequence."""

    def __init__(self, own: Piece, buffer: np.ndarray, ignored: Collection[str]) -> None:
        self._own, self._buffer, self._ignored = own, buffer, ignored
        self.positions = own.positions

    def piece(self, kind: Kind, end: int | None = None) -> Piece:
        """Of its tokens up to a position, or of all."""
        count = len(self.positions) if end is None else end - self.positions.start
        return replace(self._own, kind=kind, tokens=self._own.tokens[: count * _TOKEN])

    def beginnings(self, kinds: Collection[Kind]) -> list[Piece]:
        """The stored pieces that have no other tokens than this block's, the shortest first."""
        endings = {name.rpartition("-")[2].partition(".")[::2] for name in self._names}
        pieces = [
            self.piece(Kind(kind), self.positions.start + int(count))
            for count, kind in endings
            if kind in kinds and count.isdecimal()
        ]
        found = {piece for piece in pieces if piece.name in self._names}
        return sorted(found, key=lambda piece: (len(piece.tokens), piece.kind))

    def best(self, kind: Kind, whole: bool = False) -> Match | None:
        """The stored piece that shares most tokens with it, or with `whole` one that has all."""
        if (own := self.piece(kind)).name in self._names:
            return Match(own, self.positions.stop)
        hints = own.name.partition("-")[0]
        pages = {
            name: len(os.path.commonprefix([name, hints])) // _HINT
            for name in self._names
            if name.endswith(f".{kind}")
        }
        most = len(hints) // _HINT if whole else max(pages.values(), default=0)
        closest = sorted(name for name in pages if pages[name] == most)[:_MOST_COMPARED]
        pieces = [*self.beginnings([kind]), *filter(None, (self._read(n, kind) for n in closest))]
        tokens, start = array("i", own.tokens), own.start
        matches = [Match(p, start + shared_length(array("i", p.tokens), tokens)) for p in pieces]
        least = self.positions.stop if whole else start + 1
        return max((m for m in matches if m.end >= least), key=lambda m: m.end, default=None)

    @cached_property
    def _names(self) -> set[str]:
        with suppress(OSError):
            return set(os.listdir(self._own.folder)).difference(self._ignored)  # noqa: PTH208
        return set()

    def _read(self, name: str, kind: Kind) -> Piece | None:
        """The piece of this name, from the tokens in its file's head."""
        path = self._own.folder / name
        try:
            count = int(name.rpartition("-")[2].partition(".")[0])
            head = frames.Reader(path, name, 0, self._buffer).head
            piece = replace(self._own, kind=kind, tokens=head[: count * _TOKEN])
            if piece.name == name:
                return piece
        except (OSError, ValueError) as error:  # the second is for a name that we never write
            if isinstance(error, OSError) and not frames.is_damage(error):
                return None
        discard(path)
        return None


class Blocks:
    """Of one model under one identity. One thread at a time may use them, and their buffer."""

    def __init__(self, folder: Path, identity: str) -> None:
        self._first, self.buffer = folder / identity, frames.new_buffer()

    def of(self, tokens: Sequence[int], ignored: Collection[str] = ()) -> Iterator[Block]:
        """The files with `ignored` names count as missing."""
        folder = self._first
        for start in range(0, len(tokens), BLOCK):
            own = array("i", tokens[start : start + BLOCK]).tobytes()
            piece = Piece(folder, start, own, Kind.KEYS)
            yield Block(piece, self.buffer, ignored)
            folder = folder.with_name(piece.digest)
