"""Paths as people type and read them, which open at any length.

Unless a setting is changed, Windows opens a path of more than 259 characters only in its extended
form, with \\\\?\\ in front. The paths made here, and all that are derived from them, give that form
to `os.fspath` and so to the system. Their `str` is the plain one, for messages and manifests.
"""

import os
import sys
from pathlib import Path

__all__ = ["AnyPath", "long_path", "real_path", "user_path"]

AnyPath = str | os.PathLike[str]

if sys.platform == "win32":
    from hotcold.system.paths_windows import long_path
else:

    def long_path(path: AnyPath) -> Path:
        return Path(path)


def user_path(path: AnyPath) -> Path:
    """With ~ expanded. That of an unknown user stays, where pathlib's would raise."""
    return long_path(os.path.expanduser(str(long_path(path))))  # noqa: PTH111


def real_path(path: AnyPath) -> Path:
    """Absolute, without links, and in the capitals that the disk has. It need not exist."""
    return long_path(os.path.realpath(long_path(path)))
