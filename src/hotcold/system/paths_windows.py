"""A path that reaches Windows in its extended form, and people in its plain one."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, WindowsPath
from typing import Any

assert sys.platform == "win32"

_EXTENDED, _EXTENDED_SHARE, _DEVICE = "\\\\?\\", "\\\\?\\UNC\\", "\\\\.\\"


class _LongPath(WindowsPath):
    def __fspath__(self) -> str:
        """Even if it is short, since whoever gets it may add a name, as `shutil.rmtree` does."""
        # Windows takes the extended form literally, so dots and slashes are resolved first.
        full = os.path.abspath(str(self))  # noqa: PTH100
        if full.startswith((_EXTENDED, _DEVICE)):
            return full
        return _EXTENDED_SHARE + full[2:] if full.startswith("\\\\") else _EXTENDED + full

    def resolve(self, strict: bool = False) -> Any:
        return long_path(os.path.realpath(self, strict=strict))

    # From Python 3.13 on, pathlib lists a folder by its `str`.

    def iterdir(self) -> Any:
        return (self / name for name in os.listdir(self))  # noqa: PTH208

    def glob(self, pattern: Any, **options: Any) -> Any:
        extended = Path(os.fspath(self))
        found: Iterator[Path] = extended.glob(pattern, **options)
        return (self / path.relative_to(extended) for path in found)

    def rglob(self, pattern: Any, **options: Any) -> Any:
        return self.glob(f"**/{pattern}", **options)


def long_path(path: str | os.PathLike[str]) -> Path:
    text = str(path) if isinstance(path, Path) else os.fspath(path)
    if text.upper().startswith(_EXTENDED_SHARE):
        text = "\\\\" + text[len(_EXTENDED_SHARE) :]
    elif re.match(r"\\\\\?\\[A-Za-z]:", text):  # a volume without a letter has no plain form
        text = text.removeprefix(_EXTENDED)
    return _LongPath(text)
