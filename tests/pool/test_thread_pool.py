"""The thread pool by itself, in the C++ program exercise.cpp."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from platforms import posix_only

pytestmark = posix_only

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CHECKS = ["waking", "dozing", "tasks", "stopping"]


def need(found, what):
    if not found:
        (pytest.fail if os.environ.get("HOTCOLD_TEST_SANITIZER") else pytest.skip)(f"needs {what}")


def build(folder, *flags):
    sources, program = [CSRC / "pool.cpp", HERE / "exercise.cpp"], folder / "exercise"
    command = ["g++", "-std=c++17", "-pthread", f"-I{CSRC}", *flags, *sources, "-o", program]
    subprocess.run(command, check=True)
    return program


def passed(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and not result.stderr, result.stdout + result.stderr
    return result.stdout.split()


def fixed_addresses():
    """GCC 12's ThreadSanitizer cannot start if addresses have over 28 random bits, as in newer
    Linux kernels. A container may forbid turning that off, and then the program runs as it is."""
    command = ["setarch", "--addr-no-randomize"]
    works = shutil.which("setarch") and subprocess.run([*command, "true"]).returncode == 0
    return command if works else []


def test_every_worker_wakes_and_takes_part(tmp_path):
    need(shutil.which("g++"), "g++")
    assert passed(build(tmp_path, "-O2")) == CHECKS


def test_the_pool_has_no_data_race(tmp_path):
    need(shutil.which("g++"), "g++")
    library = subprocess.check_output(["g++", "-print-file-name=libtsan.so"], text=True).strip()
    need(Path(library).is_absolute(), "GCC's ThreadSanitizer")
    program = build(tmp_path, "-O1", "-g", "-fsanitize=thread")
    assert passed(*fixed_addresses(), program) == CHECKS
