"""Installs Wine, Windows' Python, and into it a wheel of the working tree."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tests.wine import wine
from tests.wine.wine import BASE, PYTHON, VENV, WORK, windows_path

VERSION = "3.12"
_SITE = BASE / "Lib" / "site-packages"


def install_wine() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SystemExit("Wine runs Windows' Python only on x86-64 Linux.")
    if shutil.which("wine"):
        return
    if not shutil.which("apt-get"):
        raise SystemExit("Install Wine 8 or later with this system's package manager.")
    apt = ["apt-get", "-qq"] if os.geteuid() == 0 else ["sudo", "apt-get", "-qq"]
    _run(*apt, "update")
    _run(*apt, "install", "-y", "--no-install-recommends", "wine", "wine64")


def install_hotcold() -> None:
    """Within `wine.running`. A second call repeats only what has changed."""
    _install_python()
    shutil.copy(Path(__file__).with_name("sitecustomize.py"), _SITE)
    shutil.rmtree(WORK / "wheel", ignore_errors=True)
    _run_module("tools.wheels", "windows", "--python", VERSION, "--out", WORK / "wheel")
    (wheel,) = (WORK / "wheel").glob("*.whl")

    # uv unpacks the dependencies from Linux, in seconds. They lie in the base installation.
    target = "--target", _SITE, "--python-platform", "windows", "--python-version", VERSION
    wanted = "pip", "--requirements", wine.ROOT / "pyproject.toml", "--extra", "test-base"
    _run_module("uv", "pip", "install", "--quiet", "--only-binary", ":all:", *target, *wanted)

    # hotcold goes where a user's would: into a virtual environment, by Windows' own pip.
    shutil.rmtree(VENV, ignore_errors=True)
    options = "--without-pip", "--system-site-packages"
    wine.output(BASE / "python.exe", "-m", "venv", *options, windows_path(VENV))
    options = "--no-index", "--no-deps", "--no-compile"
    wine.output(PYTHON, "-m", "pip", "--isolated", "install", *options, windows_path(wheel))


def _install_python() -> None:
    from tools import conda  # here, since only installing needs the extra `wheels`

    if (library := BASE / "bcryptprimitives.dll").exists():  # the last step
        return
    conda.install([f"python={VERSION}", "ucrt"], "win-64", BASE)
    source = Path(__file__).with_name("random_bytes.c")
    flags = "-target", "x86_64-windows-gnu", "-O3", "-shared", "-nostdlib"
    _run_module("ziglang", "cc", *flags, source, "-ladvapi32", "-o", library)


def _run_module(*command: object) -> None:
    _run(sys.executable, "-m", *command)


def _run(*command: object) -> None:
    """It shows only its errors."""
    subprocess.run([*map(str, command)], cwd=wine.ROOT, stdout=subprocess.DEVNULL, check=True)
