"""Builds hotcold, runs its GPU tests and takes its timings: `python3 -m benchmarks.gpu.check`.

It uses only what this Python already has, and no network. Each stage has a time limit, and a stage
that fails stops no other, so the JSON file is always written. Other options go to the timings.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = 470  # for all stages; the timings get what the others leave
LIMITS = {"build": 120, "doctor": 40, "tests": 130}
# The compiler's tests and the server's check nothing that a card adds.
_TESTS = "tests/gpu --ignore tests/gpu/test_gpu_server.py --ignore tests/gpu/test_gpu_compiler.py"
_WORKERS = 8  # at most, since each holds a CUDA context


def pytest_options() -> list[str]:
    """Most of the tests' time goes to compiling kernels, which several cores can share."""
    shared = ["--numprocesses", "logical", "--maxprocesses", str(_WORKERS)]
    return ["--noconftest", "-q", "--tb=short", *(shared if find_spec("xdist") else [])]


def run(
    arguments: list[str], environment: dict[str, str], limit: float | None
) -> dict[str, object]:
    start = time.monotonic()
    try:
        command = [sys.executable, "-m", *arguments]
        status = subprocess.run(command, cwd=ROOT, env=environment, timeout=limit).returncode
    except subprocess.TimeoutExpired:
        status = "out of time"
    return {"status": status, "seconds": round(time.monotonic() - start, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "emulated"], default="cuda")
    parser.add_argument("--json", type=Path, default=ROOT / "build/gpu-check/results.json")
    parser.add_argument("--no-limits", action="store_true", help="let every stage finish")
    options, others = parser.parse_known_args()
    work, output = ROOT / "build/gpu-check", options.json.absolute()
    stand_ins = "" if find_spec("psutil") else str(ROOT / "benchmarks/gpu/stand_ins")
    paths = filter(None, [str(work / "site"), stand_ins, os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "HOTCOLD_HOME": str(work / "home"),
        "HOTCOLD_TEST_DEVICE": options.device,
    }
    offline = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--upgrade"]
    stages = {
        "build": ["pip", "install", *offline, "--target", str(work / "site"), "."],
        "doctor": ["hotcold", "doctor", "--device", options.device],
        "tests": ["pytest", *pytest_options(), *_TESTS.split()],
        "timings": ["benchmarks", "gpu-check", "--device", options.device, "--json", str(output)],
    }
    stages["timings"] += others
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)
    end, outcomes = time.monotonic() + SECONDS, {}
    for name, arguments in stages.items():
        limit = None if options.no_limits else LIMITS.get(name, end - time.monotonic())
        threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"} if name == "tests" else {}
        outcomes[name] = run(arguments, environment | threads, limit)
    results = json.loads(output.read_text()) if output.exists() else {}
    output.write_text(json.dumps({"stages": outcomes} | results, indent=2) + "\n")
    failed = [name for name, outcome in outcomes.items() if outcome["status"]]
    print(f"Wrote {output}. " + (f"Failed: {', '.join(failed)}." if failed else "All passed."))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
