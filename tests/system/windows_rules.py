"""Two rules of Windows, applied to this process by an audit hook, since Wine is more lenient."""

import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path

from platforms import WINDOWS

_EVENTS = {  # with the number of paths that their arguments begin with
    "open": 1,
    "os.chmod": 1,
    "os.listdir": 1,
    "os.mkdir": 1,
    "os.remove": 1,
    "os.rename": 2,
    "os.rmdir": 1,
    "os.scandir": 1,
    "os.utime": 1,
}
# These raise no event.
_QUERIES = [(os, "stat"), (os, "lstat")] + [
    (os.path, name) for name in ("exists", "lexists", "isdir", "isfile")
]
_LONGEST = 247  # characters, of a folder: that of a file may have 12 more
_broken = None  # while the rules apply: the paths that Windows would not have opened


@contextmanager
def windows_rules(patch):
    global _broken
    _broken = broken = []
    for module, name in _QUERIES if WINDOWS else ():
        patch.setattr(module, name, _checking(getattr(module, name)))
    try:
        yield
    finally:
        _broken = None
    assert not broken, broken[:3]


def _checking(query):
    def checked(path, *arguments, **options):
        # Typer looks at every path that it parses, and does not mind a failure.
        if not sys._getframe(1).f_globals["__name__"].startswith(("typer.", "click.")):
            _check_name(path)
        return query(path, *arguments, **options)

    return checked


def _check_name(path):
    if _broken is None or not isinstance(path, str | os.PathLike):
        return
    text = os.fspath(path)
    is_extended = text.startswith("\\\\?\\")
    names = re.sub(r"^(\\\\\?\\)?[A-Za-z]:", "", text)
    too_long = len(os.path.abspath(text)) > _LONGEST and not is_extended  # noqa: PTH100
    if too_long or re.search(r'[<>:"|?*]', names) or (is_extended and "/" in text):
        _broken.append(text)


def _refuse_if_in_use(path, folder_descriptor):
    """On Linux, as Windows would, with a file or a folder of files that are open or mapped."""
    folder = f"/proc/self/fd/{folder_descriptor}" if folder_descriptor >= 0 else ""
    path = Path(folder, path).resolve()
    maps = Path("/proc/self/maps").read_bytes().splitlines()
    held = {os.fsdecode(line.split(maxsplit=5)[-1]) for line in maps}
    held |= {os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()}
    if path.suffix != ".hotcold-lock" and any(f"{each}/".startswith(f"{path}/") for each in held):
        error = PermissionError(13, "Another process is using the file", str(path))
        error.winerror = 32
        raise error


def _audit(event, arguments):
    if _broken is None or event not in _EVENTS:
        return
    count = _EVENTS[event]
    if WINDOWS:
        for path in arguments[:count]:
            _check_name(path)
    elif sys.platform == "linux" and event in ("os.remove", "os.rename"):
        for path, folder_descriptor in zip(arguments[:count], arguments[count:], strict=True):
            _refuse_if_in_use(path, folder_descriptor)


sys.addaudithook(_audit)
