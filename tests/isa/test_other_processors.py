"""The kernels of other processors, built into compare.cpp and run under emulation."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from platforms import linux_only

pytestmark = linux_only

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
ARM_COMPILER = "g++" if platform.machine() == "aarch64" else "aarch64-linux-gnu-g++"
# As in CMakeLists.txt.
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", f"-I{CSRC}"]
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
NEON_FLAGS = ["-O3", "-march=armv8.2-a+dotprod", "-fno-schedule-insns"]


def need(found: object, what: str) -> None:
    if not found:
        (pytest.fail if os.environ.get("HOTCOLD_TEST_EMULATORS") else pytest.skip)(f"needs {what}")


def build(folder: Path, compiler: str, table: str, flags: list[str], define: str) -> Path:
    """Only the table gets `flags`."""
    command, kernels, program = [compiler, *FLAGS, f"-D{define}"], folder / "o", folder / "compare"
    source = CSRC / f"isa/{table}.cpp"
    subprocess.run([*command, *WARNINGS, *flags, "-c", source, "-o", kernels], check=True)
    rest = [path for path in sorted(CSRC.glob("*.cpp")) if not path.name.startswith("bind")]
    rest += [CSRC / "isa/choose.cpp", CSRC / "isa/portable.cpp", HERE / "compare.cpp", kernels]
    rest += [CSRC / "system/faults_posix.cpp"]
    subprocess.run([*command, "-Og", *rest, "-pthread", "-static", "-o", program], check=True)
    return program


def compared(*command: str | Path) -> tuple[str, int]:
    """The table that was chosen, and the number of its results, all of which agreed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    table, count, _ = result.stdout.split()
    return table, int(count)


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    need(shutil.which(ARM_COMPILER), ARM_COMPILER)
    need(shutil.which("qemu-aarch64"), "qemu-user")
    return build(tmp_path_factory.mktemp("arm"), ARM_COMPILER, "neon", NEON_FLAGS, "HOTCOLD_NEON")


def test_neon_matches_the_portable_kernels(arm_program: Path) -> None:
    table, count = compared("qemu-aarch64", "-cpu", "neoverse-n1", arm_program)
    assert table == "neon"
    assert count > 600


def test_an_arm_processor_without_dot_products_gets_the_portable_kernels(arm_program: Path) -> None:
    assert compared("qemu-aarch64", "-cpu", "cortex-a72", arm_program, "briefly")[0] == "portable"


def test_avx512_matches_the_portable_kernels(tmp_path: Path) -> None:
    need(shutil.which("g++") and Path("/usr/include/simde").exists(), "g++ and libsimde-dev")
    flags = ["-Og", "-isystem", str(HERE / "simde_x86"), "-Wno-psabi"]
    table, count = compared(build(tmp_path, "g++", "avx512", flags, "EMULATED_AVX512"))
    assert table == "avx512"
    assert count > 300
