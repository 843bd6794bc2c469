"""Builds wheels for every platform on one Linux machine: `python -m tools.wheels`.

It needs the extra `wheels`. Zig compiles, against the headers of conda-forge's Python for the
platform. These and the objects stay in build/wheels, so a second run compiles only what changed.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from packaging.version import Version
from scikit_build_core.build import build_wheel

from tools import conda, zig

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build" / "wheels"


@dataclass(frozen=True)
class Platform:
    zig: str
    conda: str
    tag: str  # of its wheels
    suffix: str  # in the name of a module that only Python 3.11 can import


_MANYLINUX = f"manylinux_{zig.GLIBC.replace('.', '_')}"
PLATFORMS = {
    "linux-x86_64": Platform(
        f"x86_64-linux-gnu.{zig.GLIBC}",
        "linux-64",
        f"{_MANYLINUX}_x86_64",
        ".cpython-311-x86_64-linux-gnu.so",
    ),
    "linux-aarch64": Platform(
        f"aarch64-linux-gnu.{zig.GLIBC}",
        "linux-aarch64",
        f"{_MANYLINUX}_aarch64",
        ".cpython-311-aarch64-linux-gnu.so",
    ),
    "windows": Platform("x86_64-windows-gnu", "win-64", "win_amd64", ".cp311-win_amd64.pyd"),
    "macos": Platform(
        f"aarch64-macos.{zig.MACOS}",
        "osx-arm64",
        f"macosx_{zig.MACOS.replace('.', '_')}_arm64",
        ".cpython-311-darwin.so",
    ),
}
# nanobind needs the stable ABI of 3.12, so that wheel serves every later Python, but not 3.11.
PYTHONS = {"3.11": "cp311-cp311", "3.12": "cp312-abi3"}


def build(platform: Platform, python: str, out: Path) -> Path:
    """Builds and audits one wheel, and only then moves it into `out`."""
    work = WORK / f"{platform.conda}-{python}"
    if not (work / "python").exists():
        conda.unpack("python", python, platform.conda, work / "partial")
        (work / "partial").rename(work / "python")
    settings: dict[str, list[str] | str] = {
        "build-dir": str(work / "cmake"),
        "wheel.tags": f"{PYTHONS[python]}-{platform.tag}",
        "cmake.define.CMAKE_MODULE_PATH": str(zig.TOOLCHAIN.parent / "cross"),
        "cmake.define.TARGET_PYTHON": str(work / "python"),
        "cmake.define.TARGET_PYTHON_VERSION": python,
        "cmake.define.NB_SUFFIX": platform.suffix,
    }
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.chdir(ROOT), patch.dict(os.environ, zig.environment(platform.zig)):
            wheel = Path(folder, build_wheel(folder, settings))
        audit(wheel, platform)
        out.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(wheel, out / wheel.name))


def audit(wheel: Path, platform: Platform) -> None:
    """Checks that the module uses no more of Python, and of Linux, than its tags promise."""
    if "-abi3-" in wheel.name:
        subprocess.run([sys.executable, "-m", "abi3audit", "--strict", wheel], check=True)
    if platform.tag.startswith("manylinux"):
        command = [sys.executable, "-m", "auditwheel", "show", "--json", str(wheel)]
        deserved = json.loads(subprocess.check_output(command))["overall_tag"]
        # Any other library than those that every Linux has makes the tag begin with "linux".
        kind, *version = deserved.split("_")[:3]
        if kind != "manylinux" or Version(".".join(version)) > Version(zig.GLIBC):
            raise SystemExit(f"{wheel.name} deserves only the tag {deserved}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description=__doc__)
    parser.add_argument("platform", nargs="?", choices=PLATFORMS, help="by default, all of them")
    parser.add_argument(
        "--python", choices=PYTHONS, help="by default 3.12 for one platform, and both for all"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="by default, dist/")
    options = parser.parse_args()
    names = [options.platform] if options.platform else list(PLATFORMS)
    pythons = [options.python or "3.12"] if options.platform or options.python else list(PYTHONS)
    out = options.out.absolute()
    wheels = [build(PLATFORMS[name], python, out) for name in names for python in pythons]
    print(*wheels, sep="\n")


if __name__ == "__main__":
    main()
