"""Prompt and calibration text, from whatever an editor or a shell saved."""

import os
from pathlib import Path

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
_SAMPLE = 1 << 16  # bytes that it sees


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, as `decode_text` reads it."""
    return decode_text(read_data(path), os.fspath(path))


def read_data(path: str | os.PathLike[str], most: int = -1) -> bytes:
    """A file's bytes, or the first `most` of them."""
    name = os.fspath(path)
    try:
        if Path(path).is_dir():  # Windows would report this as a lack of permission
            raise InputError(f"cannot read {name}: it is a directory")
        with Path(path).open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text with no byte order mark and with Unix line ends."""
    import chardet  # slow to import, and most starts read no file

    sample = data[:_SAMPLE].translate(_TERMINAL_CODES_TO_SPACES).lower()
    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = found["encoding"]
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not valid {str(encoding).upper()} at byte {error.start}: it is damaged or "
            "in an old encoding such as Windows-1252; save it as UTF-8"
        ) from None
    if text is None or "\0" in text:
        raise InputError(f"{name} is a binary file, or text that must first be saved as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
