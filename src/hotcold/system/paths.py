"""Paths as people type and read them, which open at any length.

Unless a setting is changed, Windows opens a path of more than 259 characters only in its extended
form, with \\\\?\\ in front. The paths made here, and all that are derived from them, give that form
to `os.fspath` and so to the system. Their `str` is the plain one, for messages and manifests.
"""

import errno
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

AnyPath = str | os.PathLike[str]

_WINDOWS = sys.platform == "win32"
# Windows takes a name of these kinds for a drive, a stream, a device or another name.
_FORBIDDEN = re.compile(
    r'[<>:"/\\|?*\0-\x1f]|[. ]$|^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)


def long_path(path: AnyPath) -> Path:
    if sys.platform == "win32":
        from hotcold.system.paths_windows import LongPath

        return LongPath.of(as_given(path))
    return Path(path)


def user_path(path: AnyPath) -> Path:
    """With ~ expanded. That of an unknown user stays, where pathlib's would raise."""
    return long_path(os.path.expanduser(as_given(path)))  # noqa: PTH111


def real_path(path: AnyPath) -> Path:
    """Absolute and without links. It need not exist."""
    # Elsewhere, `resolve` raises for a loop of links.
    return long_path(path).resolve() if _WINDOWS else Path(os.path.realpath(path))


def as_given(path: AnyPath) -> str:
    """In place of `os.fspath`, for anything but opening it."""
    return str(path) if isinstance(path, Path) else os.fspath(path)


def lexists(path: AnyPath) -> bool:
    """Whether anything has this name, even a link that leads nowhere."""
    return os.path.lexists(long_path(path) if _WINDOWS and path else path)


def is_same(first: Path, second: Path) -> bool:
    """Whether both exist and are one file or folder, as in other capitals on Windows and macOS."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def is_storable(name: str) -> bool:
    """Whether a file can have this name here. Slashes part it into folders, as on the Hub."""
    return not (_WINDOWS and any(map(_FORBIDDEN.search, name.split("/"))))


def check_storable(path: Path) -> None:
    """Raises OSError if this system does not allow one of its names."""
    for name in path.parts[bool(path.anchor) :]:
        if name != ".." and not is_storable(name):
            raise OSError(errno.EINVAL, f"Windows does not allow the name {name!r}")


def recorded_path(text: str) -> PurePosixPath | PureWindowsPath | None:
    """The absolute path that this is on whichever system wrote it, or else None."""
    paths = PurePosixPath(text), PureWindowsPath(text)
    return next((path for path in paths if path.is_absolute()), None)


def cache_folder() -> Path:
    """Ours, among the user's caches."""
    if sys.platform == "win32":
        from platformdirs import user_cache_dir

        return long_path(user_cache_dir("hotcold", appauthor=False))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotcold"


def command_line(words: Sequence[str]) -> str:
    """For the user to paste into a shell. Windows' cmd knows no single quotes."""
    if not _WINDOWS:
        return shlex.join(words)
    return " ".join(w if re.fullmatch(r"[\w.:/\\-][\w.:/\\@-]*", w) else f'"{w}"' for w in words)
