"""Starts Windows programs in a Wine prefix of our own, under build/wine."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build" / "wine"
PREFIX, BASE, VENV = WORK / "prefix", WORK / "python", WORK / "venv"
PYTHON, HOTCOLD = VENV / "Scripts" / "python.exe", VENV / "Scripts" / "hotcold.exe"


def windows_path(path: Path) -> str:
    """Wine shows Linux's root as drive Z."""
    return "Z:" + str(path.absolute()).replace("/", "\\")


def environment() -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PIP_"))}
    return inherited | {
        "WINEPREFIX": str(PREFIX),
        "WINEDEBUG": "-all",
        # Microsoft's C runtime, which comes with Python. No offers to download or to add menus. No
        # mount manager, which every `stat` would ask, so that imports would take twice as long.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=;winemenubuilder.exe=;mountmgr.sys=",
        "WINEPATH": ";".join(map(windows_path, (BASE, BASE / "Library" / "bin"))),
        "HF_HUB_ETAG_TIMEOUT": "600",  # seconds; Linux's may be more than Windows' sockets take
        "LC_ALL": "C.UTF-8",  # in which Wine writes the names of files
    }


def start(*command: object, variables: Mapping[str, str] = {}, **options: Any) -> subprocess.Popen:
    """Within `running`. Under Wine 8, Python cannot start if a standard stream is a file that
    Linux opened, so they are pipes."""
    streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
    words = ["wine", *map(str, command)]
    return subprocess.Popen(words, env=environment() | dict(variables), **streams | options)


def output(*command: object, **options: Any) -> str:
    """Of a command that must succeed."""
    with start(*command, encoding="utf-8", **options) as process:
        out, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}:\n{out}{errors}")
    return out


@contextmanager
def running() -> Iterator[None]:
    """Wine's services start first, or they would hold the first program's pipes open. At the end,
    every process of this prefix stops."""

    def quietly(*command: str, check: bool = True) -> None:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), DEVNULL)
        subprocess.run(command, env=environment(), check=check, **streams)

    PREFIX.mkdir(parents=True, exist_ok=True)
    quietly("wineserver", "--persistent", check=False)  # an earlier run's may still be there
    try:
        quietly("wine", "winecfg", "-v", "win10")
        yield
    finally:
        quietly("wineserver", "--kill", check=False)
