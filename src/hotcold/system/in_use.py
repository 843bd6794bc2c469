"""Replaces and deletes files, which Windows refuses while they are open or mapped.

Virus scanners and indexers open every new file for a moment, so a refusal there is tried again.
Every function may raise OSError, whose `strerror` names the cause.
"""

import errno
import gc
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    from hotcold.system.files_windows import try_right_to_delete

_BRIEF_PAUSES = (0.01, 0.02, 0.04)  # seconds
_PAUSES = (*_BRIEF_PAUSES, 0.1, 0.2, 0.4, 0.8, 1.6)
_ADVICE = "stop any hotcold or other program that has it open"
# By Windows' error code. It denies access to a file that is to be replaced while it is open, and a
# folder is not empty until the files that were deleted from it are closed.
_CAUSES = {
    5: f"access is denied, or it is in use: {_ADVICE}",
    32: f"it is in use: {_ADVICE}",
    145: f"a file in it is in use: {_ADVICE}",
}


class InUse(PermissionError):
    """It may go well later."""


def replace(source: Path, target: Path, brief: bool = False) -> None:
    """At once and whole. `brief` is for a caller that cannot wait for seconds."""
    _patiently(lambda: source.replace(target), target, brief)


def rename_folder(folder: Path, target: Path) -> None:
    """To a name that is free. Windows' call to replace is not meant for folders."""
    _patiently(lambda: folder.rename(target), target, brief=False)


def delete(path: Path, brief: bool = False) -> None:
    """Unless it is gone."""
    _patiently(lambda: path.unlink(missing_ok=True), path, brief)


def delete_folder(folder: Path) -> None:
    """Unless it is gone. It deletes all that it can before it raises."""

    def attempt() -> None:
        failures: list[Any] = []
        shutil.rmtree(folder, onerror=lambda _call, _path, info: failures.append(info[1]))
        for failure in failures:
            if not isinstance(failure, FileNotFoundError):
                raise failure

    _patiently(attempt, folder, brief=False)


def discard_folder(folder: Path) -> None:
    """`delete_folder` for leftovers, which are no reason to fail."""
    with suppress(OSError):
        delete_folder(folder)


def check_unused(path: Path) -> None:
    """That no file of this name is in use in a way that would stop `replace` or `delete`."""
    if sys.platform == "win32" and path.is_file():
        _check_not_read_only(path)
        with suppress(FileNotFoundError):
            _patiently(lambda: try_right_to_delete(path), path, brief=False)


def _patiently(attempt: Callable[[], object], path: Path, brief: bool) -> None:
    pauses = _BRIEF_PAUSES if brief else _PAUSES
    for tries in range(len(pauses) + 1):
        try:
            attempt()
            return
        except OSError as error:
            if not (cause := _CAUSES.get(getattr(error, "winerror", 0))):
                raise
            _check_not_read_only(path)
            if tries == len(pauses):
                raise InUse(errno.EACCES, cause) from error
        if tries == len(_BRIEF_PAUSES):
            gc.collect()  # a mapping of our own may be garbage that is still in a cycle
        time.sleep(pauses[tries])


def _check_not_read_only(path: Path) -> None:
    with suppress(FileNotFoundError):
        if os.path.isfile(path) and not path.stat().st_mode & stat.S_IWRITE:  # noqa: PTH113
            raise PermissionError(errno.EACCES, "it is read-only")
