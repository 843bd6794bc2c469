"""Sets up a clone and runs it, on any system, with nothing but Python.

    python tasks.py run                installs into .venv, and prints a model's answer
    python tasks.py test [ARG...]      installs what the tests need, and runs pytest
    python tasks.py install [EXTRA...] only installs, with these extras of pyproject.toml

An older Python must be able to parse this file, to say that it is too old.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
WINDOWS = sys.platform == "win32"
PYTHON = VENV / "Scripts" / "python.exe" if WINDOWS else VENV / "bin" / "python"

OLDEST_PYTHON = (3, 11)
BUILD_INPUTS = ["pyproject.toml", "CMakeLists.txt", "csrc/**/*", "tools/**/*.cmake"]
# The tests that need PyTorch, Ray or a browser have never run on Windows.
TEST_EXTRA = "test-base" if WINDOWS else "test"
PROMPT = "Explain in two sentences why the sky is blue."
# A file stays with one worker, so its fixtures are made once. tests/conftest.py sets the order.
IN_PARALLEL = "--numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder"


def call(*command: str | Path, stdin: int | None = None, stdout: int | None = None) -> None:
    """Ends this program if the command fails, which will have said why."""
    status = subprocess.run(command, cwd=ROOT, stdin=stdin, stdout=stdout).returncode
    if status:
        sys.exit(status)


def make_environment() -> None:
    """Keeps a .venv that can install hotcold, and otherwise makes one."""
    check = f"import pip, sys; sys.exit(sys.version_info < {OLDEST_PYTHON})"
    try:
        subprocess.run([PYTHON, "-c", check], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        if sys.version_info < OLDEST_PYTHON:
            sys.exit(
                f"hotcold needs Python 3.11 or later, and this is {sys.version.split()[0]}: try "
                + ("py -3.12 tasks.py" if WINDOWS else "make PYTHON=python3.12")
            )
        call(sys.executable, "-m", "venv", "--clear", VENV)


def is_installed(name: str) -> bool:
    """Whether .venv/NAME, which stands for "base" or an extra, is newer than the build's inputs."""
    stamp = VENV / name
    inputs = [path for pattern in BUILD_INPUTS for path in ROOT.glob(pattern) if path.is_file()]
    return stamp.exists() and all(path.stat().st_mtime <= stamp.stat().st_mtime for path in inputs)


def requirements(extras: list[str]) -> list[str]:
    """What hotcold needs with these extras. .venv reads it, as this Python may lack tomllib."""
    read = "import json, sys, tomllib; print(json.dumps(tomllib.load(sys.stdin.buffer)['project']))"
    text = (ROOT / "pyproject.toml").read_bytes()
    project = json.loads(subprocess.check_output([PYTHON, "-c", read], input=text))
    known, needed = project["optional-dependencies"], list(project["dependencies"])
    waiting = list(extras)
    for extra in waiting:
        if extra not in known:
            sys.exit(f"There is no extra {extra}. Choose from {', '.join(known)}.")
        for requirement in known[extra]:
            if requirement.startswith("hotcold["):  # one extra includes another
                waiting.append(requirement[len("hotcold[") : -1])
            else:
                needed.append(requirement)
    return needed


def install(*extras: str) -> None:
    """An editable install, which only a change to the C++ or the dependencies outdates. Adding an
    extra compiles nothing."""
    make_environment()
    missing = [name for name in ("base", *extras) if not is_installed(name)]
    if not missing:
        return
    wanted = requirements([name for name in missing if name != "base"])
    if "base" in missing:
        print("Compiling hotcold into .venv, which takes a few minutes.", file=sys.stderr)
        wanted += ["--editable", "."]
    # What pip prints must not get into an answer that the user redirects.
    call(PYTHON, "-m", "pip", "install", "--quiet", *wanted, stdout=sys.stderr.fileno())
    for name in missing:
        (VENV / name).touch()


def main(arguments: list[str]) -> None:
    task, *rest = arguments or [""]
    if task == "run" and not rest:
        install()
        options = ["--temp", "0", "-n", "200", "-p", PROMPT]
        call(PYTHON, "-m", "hotcold", "run", *options, stdin=subprocess.DEVNULL)
    elif task == "test":
        install(TEST_EXTRA)
        call(PYTHON, "-m", "pytest", *IN_PARALLEL.split(), *rest)
    elif task == "install":
        install(*rest)
    else:
        sys.exit(__doc__.rsplit("\n\n", 1)[0])


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
