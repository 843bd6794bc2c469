"""Prompt and calibration text, from whatever an editor or a shell saved."""

import codecs
import os
import re
import unicodedata
from pathlib import Path

from hotcold.errors import InputError

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32LE",
    codecs.BOM_UTF32_BE: "UTF-32BE",
    codecs.BOM_UTF16_LE: "UTF-16LE",
    codecs.BOM_UTF16_BE: "UTF-16BE",
    codecs.BOM_UTF8: "UTF-8",
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # not white space or escape


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, as `decode_text` reads it."""
    name = os.fspath(path)
    try:
        if Path(path).is_dir():  # Windows would report this as a lack of permission
            raise InputError(f"cannot read {name}: it is a directory")
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text with no byte order mark and with Unix line ends."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not valid {encoding} at byte {error.start}: it is damaged or in an old "
            "encoding such as Windows-1252; save it as UTF-8"
        ) from None
    if text is None or "\0" in text:
        raise InputError(f"{name} is a binary file, not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # In UTF-16 the high byte is zero for ASCII, and a control byte for most other alphabets.
    controls = len(_CONTROL_BYTE.findall(data))
    if b"\0" not in data and 4 * controls <= len(data):
        return "UTF-8"
    if 8 * controls <= len(data) and data.decode(errors="ignore").encode() == data:
        return None  # UTF-8 with a stray zero, which would pass for Chinese in UTF-16
    readings = {name: text for name in ("UTF-16LE", "UTF-16BE") if (text := _legible(data, name))}
    return max(readings, key=lambda name: _likelihood(readings[name]), default=None)


def _legible(data: bytes, encoding: str) -> str | None:
    """Nearly any bytes decode as UTF-16, but only text avoids all the unprintable characters."""
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        return None
    # Above U+FFFF, an unassigned character may just be an emoji that is newer than Python.
    kinds = {unicodedata.category(c) for c in set(text) - set("\t\n\v\f\r\x1b") if c <= "\uffff"}
    return None if kinds & {"Cc", "Cn", "Co"} else text


def _likelihood(text: str) -> tuple[int, int]:
    """Text in the right byte order has more ASCII and draws on fewer blocks of characters."""
    return len(text.encode("ascii", "ignore")), -len({ord(c) >> 8 for c in set(text)})
