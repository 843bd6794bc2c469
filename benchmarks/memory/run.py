"""The peak memory of the library and of a busy server, on synthetic models, against the budget."""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.memory.loads import Budget, peak_gib
from benchmarks.memory.models import MODELS, save

# Each load's requests, in units of --requests. Those of `chat_many` are very short.
_LOADS = {"streams": 1, "threads": 1, "server": 1, "chat_many": 32}


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=0.4, help="GiB")
    parser.add_argument("--requests", type=int, default=12, help="and then ten times as many")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--loads", nargs="+", choices=_LOADS, default=list(_LOADS))
    parser.add_argument("--against", metavar="PYTHON", help="one that has another release")
    options = parser.parse_args()
    default, given = Budget(options.budget, given=False), Budget(options.budget, given=True)
    columns = {
        "Default": (default, 1, None),
        "Default, 10x": (default, 10, None),
        "Given, 10x": (given, 10, None),
    }
    if options.against:
        columns["Other release: default, 10x"] = (default, 10, options.against)
    print("| Model | Load | Requests |", " | ".join(columns), "|", flush=True)
    overruns = 0
    with tempfile.TemporaryDirectory() as folder:
        files = {name: save(MODELS[name], Path(folder, f"{name}.hotcold")) for name in MODELS}
        for name, load in product(options.models, options.loads):
            requests, cells = _LOADS[load] * options.requests, []
            for budget, times, python in columns.values():
                peak = peak_gib(files[name], load, times * requests, budget, python)
                cells.append(f"{peak:.2f}")
                if peak > budget.gib and not python:
                    overruns += 1
            print(f"| {name} | {load} | {requests} |", " | ".join(cells), "|", flush=True)
    return f"{overruns} runs took more than {options.budget} GiB." if overruns else None
