"""`hotcold bench` on one packed file, on Linux and with the Windows wheel under Wine, in turns.

Run `make test-windows` first, which installs that wheel.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from tests.wine import wine

PHASES = ("decode", "prefill")


def rates(system: str, path: Path, options: list[str]) -> dict[str, float]:
    """Tokens a second in each phase, at the default sparsity."""
    if system == "Wine":
        printed = wine.output(wine.HOTCOLD, "bench", wine.windows_path(path), *options)
    else:
        command = [sys.executable, "-m", "hotcold", "bench", path, *options]
        printed = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
    report = json.loads(printed)
    return {phase: report[phase][-1]["tokens_per_second"] for phase in PHASES}


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a packed file")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if not wine.HOTCOLD.exists():
        return "Run `make test-windows` first."

    options = ["-t", given.threads, "-r", "2", "-p", "256", "-n", "64", "--device", "cpu", "--json"]
    rounds = []
    with wine.running():
        for number in range(given.rounds):
            systems = ["Linux", "Wine"][:: -1 if number % 2 else 1]
            rounds.append({system: rates(system, given.file, options) for system in systems})
    for phase in PHASES:
        linux, windows = ([each[system][phase] for each in rounds] for system in ("Linux", "Wine"))
        ratios = [theirs / ours for ours, theirs in zip(linux, windows, strict=True)]
        print(
            f"{phase}: {median(linux):.1f} tokens/s on Linux, {median(windows):.1f} under Wine; "
            f"ratio {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
        )
    return None
