"""Prompt and calibration text, from whatever an editor or a shell saved."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hotcold.errors import InputError

# Old encodings cannot be told apart with certainty, so they are refused.
_ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
# chardet sees a copy in small letters and without a terminal's codes, or it would call a coloured
# log binary, and likewise text that begins as some format does, such as "ID3".
_TERMINAL_CODES_TO_SPACES = bytes.maketrans(b"\a\b\x1a\x1b", b"    ")
_SAMPLE = 1 << 16  # bytes that it sees, and that are decoded at a time


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, as `decode_text` reads it."""
    return decode_text(read_data(path), os.fspath(path))


def read_pieces(path: str | os.PathLike[str]) -> Iterator[str]:
    """`read_text` a piece at a time, for a file of any size."""
    with _opened(path) as file:
        yield from _decoded(file, os.fspath(path))


def read_data(path: str | os.PathLike[str], most: int = -1) -> bytes:
    """A file's bytes, or the first `most` of them."""
    with _opened(path) as file:
        return file.read(most)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text with no byte order mark and with Unix line ends."""
    return "".join(_decoded(io.BytesIO(data), name))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    name = os.fspath(path)
    try:
        if Path(path).is_dir():  # Windows would report this as a lack of permission
            raise InputError(f"cannot read {name}: it is a directory")
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def _decoded(file: BinaryIO, name: str) -> Iterator[str]:
    import chardet  # slow to import, and most starts read no file

    data = file.read(_SAMPLE)
    sample = data.translate(_TERMINAL_CODES_TO_SPACES).lower()
    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    binary = InputError(f"{name} is a binary file, or text that must first be saved as UTF-8")
    if not (encoding := found["encoding"]):
        raise binary
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    done = 0  # bytes
    while data:
        following = file.read(_SAMPLE)
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            place = done + len(data) - len(error.object) + error.start
            raise InputError(
                f"{name} is not valid {encoding.upper()} at byte {place}: it is damaged or "
                "in an old encoding such as Windows-1252; save it as UTF-8"
            ) from None
        if "\0" in text:
            raise binary
        yield text if done else text.lstrip("\ufeff")
        done, data = done + len(data), following
