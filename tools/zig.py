"""The clang of the package `ziglang`, which needs no SDK and compiles for every system."""

import platform
import sysconfig
from importlib.util import find_spec
from pathlib import Path

# Zig changes its options between minor releases. The extra `wheels` has the same range.
REQUIREMENT = "ziglang>=0.17.1,<0.18"
GLIBC = "2.28"  # the oldest that a Linux build runs on, as NumPy's wheels do
MACOS = "13.0"  # likewise
TOOLCHAIN = Path(__file__).parent / "cmake" / "zig.cmake"


def own_target() -> str:
    """Zig's name for what this Python runs on. Without one, Zig would use every instruction of this
    processor in all of the code."""
    system = sysconfig.get_platform()
    if system.startswith("win"):  # an x86 Python may run on an Arm machine
        processor = {"win-amd64": "x86_64", "win-arm64": "aarch64"}.get(system)
        if not processor:
            raise SystemExit("hotcold needs a 64-bit Python, and this one has 32 bits.")
        return f"{processor}-windows-gnu"
    processor = platform.machine().replace("arm64", "aarch64")
    if system.startswith("macosx"):
        return f"{processor}-macos.{MACOS}"
    library = f"gnu.{GLIBC}" if platform.libc_ver()[0] == "glibc" else "musl"
    return f"{processor}-linux-{library}"


def environment(target: str) -> dict[str, str]:
    """The variables that make CMake compile for `target`."""
    package = find_spec("ziglang")
    if not package or not package.origin:
        raise SystemExit(f'Building hotcold needs a C++ compiler: pip install "{REQUIREMENT}"')
    return {
        "CMAKE_TOOLCHAIN_FILE": TOOLCHAIN.as_posix(),
        "HOTCOLD_ZIG_FOLDER": Path(package.origin).parent.as_posix(),
        "HOTCOLD_ZIG_TARGET": target,
    }
