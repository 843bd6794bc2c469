"""A file that is checked frame by frame, so that its reader never hands out a wrong byte.

It has a head of one page, and then a body in frames of up to 4 MiB. Each is padded to whole pages,
and ends with a checksum that also covers its offset and the file's label. So a file that was
written under another label fails too. Nothing passes through the page cache.
"""

import errno
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
import xxhash

from hotcold.formats.checksums import SIZE
from hotcold.formats.tensor_writer import PAGE
from hotcold.system.files import UncachedFile
from hotcold.system.mapping import lazy_bytes
from hotcold.system.private import UncachedWriter

FRAME = 4 << 20  # bytes


class Damaged(OSError):
    """The file is cut short, or is not what was written under its label."""


def is_damage(error: Exception) -> bool:
    """Other errors, such as too many open files, say nothing of the file."""
    return isinstance(error, Damaged) or getattr(error, "errno", None) == errno.EIO


def new_buffer() -> np.ndarray:
    """For one reader or writer at a time."""
    return lazy_bytes(FRAME, huge_pages=True)


def file_bytes(body: int) -> int:
    whole, rest = divmod(body, FRAME - SIZE)
    return PAGE + whole * FRAME + (_frame_bytes(rest) if rest else 0)


def write(
    path: Path, label: str, head: bytes, body: Iterable[np.ndarray], buffer: np.ndarray
) -> None:
    offset = 0

    def send(filled: int) -> None:
        nonlocal offset
        frame = buffer[: _frame_bytes(filled)]
        frame[filled:] = 0
        frame[-SIZE:] = np.frombuffer(_checksum(frame, label, offset), np.uint8)
        file.write(frame)
        offset += len(frame)

    with closing(UncachedWriter(path)) as file:
        buffer[: len(head)] = np.frombuffer(head, np.uint8)
        send(len(head))
        filled = 0
        for array in body:
            left = _bytes_of(array)
            while len(left):
                count = min(len(left), FRAME - SIZE - filled)
                buffer[filled : filled + count], left = left[:count], left[count:]
                filled += count
                if filled == FRAME - SIZE:
                    send(filled)
                    filled = 0
        if filled:
            send(filled)


class Reader:
    """Of a file whose body has `body` bytes. Every method may raise OSError."""

    def __init__(self, path: Path, label: str, body: int, buffer: np.ndarray) -> None:
        self._file, self._label, self._buffer = UncachedFile(path), label, buffer
        self._offset, self._unread = 0, body
        self.head = self._next_frame(PAGE - SIZE).tobytes()  # with its padding
        self._ready = buffer[:0]

    def read(self, into: np.ndarray, stored: int) -> None:
        """Fills a contiguous array with the start of the body's next `stored` bytes."""
        target = _bytes_of(into)
        while stored:
            if not len(self._ready):
                if not self._unread:
                    raise Damaged("it has less than its reader expects")
                self._ready = self._next_frame(min(self._unread, FRAME - SIZE))
                self._unread -= len(self._ready)
            taken, self._ready = self._ready[:stored], self._ready[stored:]
            wanted = min(len(taken), len(target))
            target[:wanted] = taken[:wanted]
            target, stored = target[wanted:], stored - len(taken)

    def _next_frame(self, filled: int) -> np.ndarray:
        frame = self._buffer[: _frame_bytes(filled)]
        if self._file.read(self._offset, frame, len(frame)) < len(frame):
            raise Damaged("it is cut short")
        if frame[-SIZE:].tobytes() != _checksum(frame, self._label, self._offset):
            raise Damaged("a checksum is wrong")
        self._offset += len(frame)
        return frame[:filled]


def _frame_bytes(filled: int) -> int:
    return -(-(filled + SIZE) // PAGE) * PAGE


def _checksum(frame: np.ndarray, label: str, offset: int) -> bytes:
    seed = xxhash.xxh3_64_intdigest(ascii((label, offset)).encode())
    return xxhash.xxh3_64_digest(frame[:-SIZE].data, seed)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
