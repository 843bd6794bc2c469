"""Results that are slow to make and safe to lose, under the user's cache."""

import os
from contextlib import suppress
from pathlib import Path

import xxhash

from hotcold import store

_MOST_FILES = 64  # of one kind: the free VRAM, and with it the key, differs from day to day
_CHECKSUM = 8  # bytes


def folder(kind: str) -> Path:
    return store.folder().parent / kind


def load(kind: str, key: bytes) -> bytes | None:
    """None if nothing sound is stored."""
    try:
        stored = _path(kind, key).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM], stored[_CHECKSUM:]
    return data if checksum == xxhash.xxh3_64_digest(data) else None


def save(kind: str, key: bytes, data: bytes) -> None:
    """Needs no lock: a file that two writers garble fails its checksum, and is made again."""
    with suppress(OSError):
        folder(kind).mkdir(parents=True, exist_ok=True)
        _path(kind, key).write_bytes(xxhash.xxh3_64_digest(data) + data)
        for path in sorted(folder(kind).glob("*.cache"), key=os.path.getmtime)[:-_MOST_FILES]:
            path.unlink()


def _path(kind: str, key: bytes) -> Path:
    return folder(kind) / f"{xxhash.xxh3_128_hexdigest(key)}.cache"
