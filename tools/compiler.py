"""Chooses the C++ compiler of an install from source: the user's, else the system's, else Zig's."""

import os
import platform
import shutil
import subprocess

from tools import zig


def requirements() -> list[str]:
    """The packages that must be installed before `environment` is called."""
    return [] if _user_has_chosen() or _system_compiler() else [zig.REQUIREMENT]


def environment() -> dict[str, str]:
    """The variables that tell CMake the choice."""
    if _user_has_chosen():
        return {}
    if name := _system_compiler():
        return {"CXX": name}  # scikit-build-core would name the one that built Python
    return zig.environment(zig.own_target())


def _user_has_chosen() -> bool:
    return bool(os.environ.get("CXX") or os.environ.get("CMAKE_TOOLCHAIN_FILE"))


def _system_compiler() -> str | None:
    if platform.system() == "Windows":
        return None  # its usual compilers do not suit, as CMakeLists.txt explains
    # Without Apple's developer tools, `c++` exists, but only offers to install them.
    apples_tools = ["/usr/bin/xcode-select", "--print-path"]
    if (
        platform.system() == "Darwin"
        and subprocess.run(apples_tools, capture_output=True).returncode
    ):
        return None
    return next(filter(shutil.which, ["c++", "g++", "clang++"]), None)
