"""Tests the Windows wheel under Wine: `make test-windows`."""

import argparse
import subprocess
import sys
from pathlib import Path

from tasks import IN_PARALLEL
from tests.wine import wine
from tests.wine.install import install_hotcold, install_wine

# What depends most on the system, and takes a few minutes.
QUICK = [
    "tests/system",
    "tests/isa/test_this_processor.py",
    "tests/release/test_released_files.py",
    "tests/weights/test_ram_budget.py",
    "tests/loading/test_file_in_use.py",
    "tests/server/test_openai_routes.py",
    "tests/text/test_text_files.py",
]


def on_windows(arguments: list[str]) -> int:
    command = wine.PYTHON, "-m", "pytest", *IN_PARALLEL.split(), *arguments
    with wine.start(*command, cwd=wine.ROOT, stderr=subprocess.STDOUT) as process:
        while shown := process.stdout.read1():
            sys.stdout.buffer.write(shown)
            sys.stdout.buffer.flush()
    return process.returncode


def across(arguments: list[str]) -> int:
    tests = Path(__file__).with_name("across.py")
    command = [sys.executable, "-m", "pytest", "--capture=no", tests, *arguments]
    return subprocess.run(command, cwd=wine.ROOT).returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tests.wine",
        description=__doc__,
        epilog="Any other arguments go to Windows' pytest, and then nothing else runs.",
        allow_abbrev=False,
    )
    parser.add_argument("--quick", action="store_true", help="only a few minutes' worth")
    options, others = parser.parse_known_args()
    install_wine()
    with wine.running():
        install_hotcold()
        if others:
            return on_windows(others)
        if options.quick:
            return max(on_windows(QUICK), across(["-k", "synthetic"]))
        return max(on_windows([]), across([]))


if __name__ == "__main__":
    sys.exit(main())
