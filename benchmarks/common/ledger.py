"""Results kept on disk under a hash of all that determines them, so that none is computed twice."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

import hotcold
from hotcold.backends import _native
from hotcold.formats.tensorfile import map_file

_ENGINE = "config.py", "backends/*.py", "engine/*.py", "formats/*.py", "model/**/*.py"
_PREPARE = "formats/*.py", "rows/*.py", "offline/**/*.py", "offline/text/texts/*"


class Ledger:
    """A file for each entry, so several processes can share it. Keys are anything JSON holds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: object, suffix: str = ".json") -> Path:
        return self._folder / (xxhash.xxh3_128_hexdigest(json.dumps(key).encode()) + suffix)

    def get(self, key: object) -> Any:
        path = self.path(key)
        return json.loads(path.read_text()) if path.exists() else None

    def put(self, key: object, value: object) -> None:
        self.write(self.path(key), json.dumps(value).encode())

    def write(self, path: Path, data: bytes) -> None:
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(data)
        partial.replace(path)

    def checksum(self, file: Path) -> str:
        """Of its contents, which are read again only if it has been written to."""
        status = file.stat()
        key = "checksum", str(file.resolve()), status.st_size, status.st_mtime_ns
        if self.get(key) is None:
            self.put(key, xxhash.xxh3_128_hexdigest(map_file(file)))
        return self.get(key)


@cache
def engine_version() -> str:
    """Changes with the native module, the Python that runs a model, and the choice of kernels."""
    kernels = os.environ.get("HOTCOLD_KERNELS") or _native.instruction_sets()[0]
    return xxhash.xxh3_64_hexdigest(
        kernels.encode() + Path(_native.__file__).read_bytes() + _sources(_ENGINE)
    )


def prepare_version() -> str:
    """Changes with the code and the text that make a packed file."""
    return xxhash.xxh32_hexdigest(_sources(_PREPARE))


def _sources(patterns: tuple[str, ...]) -> bytes:
    package = Path(hotcold.__file__).parent
    return b"".join(f.read_bytes() for part in patterns for f in sorted(package.glob(part)))
