"""Prompt and calibration text, from whatever an editor or a shell saved."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from hotcold.errors import InputError
from hotcold.system.paths import as_given, long_path

_PIECE = 1 << 16  # bytes that are decoded at a time


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, as `decode_text` reads it."""
    return decode_text(read_data(path), as_given(path))


def read_pieces(path: str | os.PathLike[str]) -> Iterator[str]:
    """`read_text` a piece at a time, for a file of any size."""
    with _opened(path) as file:
        yield from _decoded(file, as_given(path))


def read_data(path: str | os.PathLike[str], most: int = -1) -> bytes:
    """A file's bytes, or the first `most` of them."""
    with _opened(path) as file:
        return file.read(most)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text with no byte order mark and with Unix line ends."""
    return "".join(_decoded(io.BytesIO(data), name))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    name = as_given(path)
    try:
        if long_path(path).is_dir():  # Windows would report this as a lack of permission
            raise InputError(f"cannot read {name}: it is a directory")
        with long_path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def _decoded(file: BinaryIO, name: str) -> Iterator[str]:
    data, done = file.read(_PIECE), 0
    # JSON allows the same three encodings as we do. Statistical detectors read no more of what
    # editors save, and take some UTF-8, such as a coloured log, for binary.
    characters = codecs.getincrementaldecoder(json.detect_encoding(data))()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    while data:
        following = file.read(_PIECE)
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            place = done + len(data) - len(error.object) + error.start
            raise InputError(
                f"{name} is not valid {error.encoding.upper()} at byte {place}: it is binary, "
                "damaged or in an old encoding such as Windows-1252; save it as UTF-8"
            ) from None
        if "\0" in text:
            raise InputError(f"{name} is a binary file, or text in another form: save it as UTF-8")
        yield text if done else text.lstrip("\ufeff")
        done, data = done + len(data), following
