"""The user's calibration text, read once, in memory that does not follow its size."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hotcold.text.files import read_pieces

_PASSAGE = 4096  # characters: several windows of tokens
_MOST_PASSAGES = 128  # half of them still hold more tokens than any calibration uses


class UserText(NamedTuple):
    names: tuple[str, ...]  # of its files
    digest: str  # of all of it, for the recipe
    sample: str  # all of a short text, or evenly spaced passages of a long one


def read_user_text(files: Sequence[str | os.PathLike[str]]) -> UserText | None:
    if not files:
        return None
    digest = hashlib.sha256()

    def pieces() -> Iterator[str]:
        for index, file in enumerate(files):
            if index:
                digest.update(b"\0")
                yield "\n\n"
            for piece in read_pieces(file):
                digest.update(piece.encode())
                yield piece

    sample = _spaced(_passages(pieces()))
    return UserText(tuple(map(str, files)), digest.hexdigest()[:16], sample)


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % _PASSAGE
        yield from (rest[first : first + _PASSAGE] for first in range(0, whole, _PASSAGE))
        rest = rest[whole:]
    yield rest


def _spaced(passages: Iterable[str]) -> str:
    """A pipe's length is unknown, so whenever too many are kept, every other one is dropped."""
    kept: list[str] = []
    stride = 1
    for index, passage in enumerate(passages):
        if index % stride == 0:
            kept.append(passage)
        if len(kept) > _MOST_PASSAGES:
            kept, stride = kept[::2], 2 * stride
    return ("" if stride == 1 else "\n\n").join(kept)
