"""A path that reaches Windows in its extended form, and people in its plain one."""

import ntpath
import os
import re
from pathlib import Path, WindowsPath
from typing import Any

_EXTENDED, _EXTENDED_SHARE, _DEVICE = "\\\\?\\", "\\\\?\\UNC\\", "\\\\.\\"
# After a colon, NTFS would look for a hidden stream within another file. These are the stand-ins
# that WSL and Cygwin store for the characters that Windows forbids.
_STAND_INS = {ord(character): 0xF000 + ord(character) for character in '<>:"|?*'}


class LongPath(WindowsPath):
    @classmethod
    def of(cls, text: str) -> "LongPath":
        """From either form."""
        if text.upper().startswith(_EXTENDED_SHARE):
            text = "\\\\" + text[len(_EXTENDED_SHARE) :]
        elif re.match(r"\\\\\?\\[A-Za-z]:", text):  # a volume without a letter has no plain form
            text = text.removeprefix(_EXTENDED)
        return cls(text)

    def __fspath__(self) -> str:
        """Even if it is short, since whoever gets it may add a name, as `shutil.rmtree` does."""
        full = self._full()
        if full.startswith((_EXTENDED, _DEVICE)):
            return full
        if full.startswith("\\\\"):
            return _EXTENDED_SHARE + full[2:].translate(_STAND_INS)
        return _EXTENDED + full[:2] + full[2:].translate(_STAND_INS)

    def _full(self) -> str:
        """Absolute and without dots, since Windows takes the extended form literally."""
        text = str(self)
        if self.is_absolute():
            return ntpath.normpath(text)
        if text == self.name:
            return ntpath.abspath(text)  # which makes a device of NUL, but also of owner/aux.x
        start = ntpath.abspath(self.anchor or ".").rstrip("\\")
        return ntpath.normpath(f"{start}\\{text[len(self.anchor) :]}")

    def resolve(self, strict: bool = False) -> Any:
        try:
            return self.of(os.path.realpath(self, strict=strict))
        except OSError:  # some drives, such as mounted cloud storage, cannot name their own files
            if strict:
                raise
            return self.of(self._full())

    # From Python 3.13 on, pathlib judges this by `__fspath__`, and lists a folder by its `str`.

    def is_absolute(self) -> bool:
        return bool(self.drive and self.root)

    def iterdir(self) -> Any:
        return (self / name for name in os.listdir(self))  # noqa: PTH208

    def glob(self, pattern: Any, **options: Any) -> Any:
        extended = Path(os.fspath(self))
        return (self / path.relative_to(extended) for path in extended.glob(pattern, **options))

    def rglob(self, pattern: Any, **options: Any) -> Any:
        return self.glob(f"**/{pattern}", **options)
