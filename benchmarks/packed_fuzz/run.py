"""Fuzzes the packed file's reader with damaged and odd files, whose checksums are made right.

    python -m benchmarks packed-fuzz --minutes 10 --asan

A worker with limits on time and memory opens each file, inspects, plans and loads it, and generates
and chats with it. Anything but success or a one-line hotcold.Error is a finding. --asan builds
csrc/ with GCC's AddressSanitizer, into build/asan, so that a read out of bounds is one too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path

from benchmarks.packed_fuzz.worker import MEMORY

_ROOT = Path(__file__).parents[2]
_LAST_WORDS = 4000  # characters


def _output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def build_sanitized() -> tuple[Path, dict[str, str]]:
    """The native module, and what must be in the environment of a process that loads it."""
    folder = _ROOT / "build" / "asan"
    if not (folder / "CMakeCache.txt").exists():
        _output(
            *("cmake", "-S", _ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=None"),
            "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=address -fno-omit-frame-pointer",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dnanobind_DIR={_output(sys.executable, '-m', 'nanobind', '--cmake_dir')}",
        )
    _output("cmake", "--build", folder)
    # The sanitizer must find C++'s exceptions when it starts, and Python does not link them.
    libraries = (_output("g++", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++"))
    options = f"detect_leaks=0:malloc_context_size=0:hard_rss_limit_mb={MEMORY >> 20}"
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}
    return next(folder.glob("_native*.so")), environment


class Worker:
    """A process, which is started again whenever a case ends it."""

    def __init__(self, folder: Path, sanitized: bool) -> None:
        module, environment = build_sanitized() if sanitized else (None, {})
        self._command = [sys.executable, "-m", "benchmarks.packed_fuzz.worker"]
        self._command += [str(module)] if module else []
        one_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
        self._environment = os.environ | environment | one_thread | {"HOTCOLD_HOME": str(folder)}
        self._log, self._process = folder / "log", None

    def attempt(self, name: str) -> tuple[list[str], str | None]:
        """The uses that passed, and any finding."""
        self._log.write_bytes(b"")
        if self._process is None:
            with self._log.open("a") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self._process = subprocess.Popen(
                    self._command, cwd=_ROOT, env=self._environment, text=True, **pipes
                )
        print(name, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return tuple(json.loads(answer))
        status = self.close()
        return [], f"{self._log.read_text(errors='replace')[:_LAST_WORDS]}\nexit status {status}"

    def close(self) -> int | None:
        process, self._process = self._process, None
        if process:
            process.communicate()
        return process and process.returncode


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--asan", action="store_true")
    parser.add_argument("--case", nargs="+", metavar="SEED:NUMBER", help="try only these again")
    options = parser.parse_args()
    passed, findings, cases = Counter(), Counter(), 0
    with tempfile.TemporaryDirectory(prefix="hotcold-fuzz-") as folder:
        worker = Worker(Path(folder), options.asan)
        end, before = time.monotonic() + 60 * options.minutes, sum(os.times()[2:4])
        for name in options.case or (f"{options.seed}:{number}" for number in count()):
            if time.monotonic() > end:
                break
            uses, finding = worker.attempt(name)
            cases += 1
            passed.update(uses)
            if finding:
                kind = finding.strip().rpartition("\n")[2][:50]
                if not findings[kind] or options.case:
                    print(f"Case {name}:\n{finding}", flush=True)
                findings[kind] += 1
        worker.close()
    print(f"{cases:,} cases in {sum(os.times()[2:4]) - before:.0f} processor seconds. Passed:")
    print("\n".join(f"  {use:14}{number:8,}" for use, number in passed.most_common()))
    if findings:
        return "\n".join(["Findings:", *(f"  {n} of: {kind}" for kind, n in findings.items())])
    print("No findings.")
    return None
