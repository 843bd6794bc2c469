"""The time and memory of `hotcold` commands, each in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HOTCOLD = [sys.executable, "-m", "hotcold"]


@dataclass
class Run:
    seconds: float = 0
    cpu_seconds: float = 0
    resident: int = 0  # peak bytes, mapped files included
    anonymous: int = 0  # peak bytes that are not page cache, sampled every 20 ms
    output: str = ""


def report(*arguments: object) -> dict:
    return json.loads(subprocess.check_output([*HOTCOLD, *map(str, arguments), "--json"]))


def watch(arguments: list[str], environment: dict[str, str] | None = None) -> Run:
    run, start, used = Run(), time.perf_counter(), sum(os.times()[2:4])
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            [*HOTCOLD, *arguments], stdin=subprocess.DEVNULL, stdout=output, env=environment
        ) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes = {k: 1024 * int(v) for k, v in re.findall(r"(\w+):\s+(\d+) kB", status)}
                run.resident = max(run.resident, sizes.get("VmHWM", 0))
                run.anonymous = max(run.anonymous, sizes.get("RssAnon", 0))
                time.sleep(0.02)
        if process.returncode:
            raise SystemExit(f"hotcold {arguments[0]} failed")
        run.seconds = time.perf_counter() - start
        run.cpu_seconds = sum(os.times()[2:4]) - used
        output.seek(0)
        run.output = output.read().strip()
    return run


def first_output_seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(
        [*HOTCOLD, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode:
        raise SystemExit(f"hotcold {arguments[0]} failed")
    return seconds
