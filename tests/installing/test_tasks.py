"""The commands that set up a clone and run it."""

import shutil
import subprocess
from pathlib import Path


def test_make_checks_pythons_version_and_replaces_an_unusable_environment(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "Makefile", tmp_path)
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name, script in {"old": "exit 1", "new": 'echo "$@" >> calls'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("python", "pip"):
        shutil.copy(tmp_path / "old", tmp_path / ".venv" / "bin" / name)

    def make(python):
        command = ["make", "environment", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "needs Python 3.11" in make("./old").stderr
    assert make("./new").returncode == 0
    assert "-m venv --clear .venv" in (tmp_path / "calls").read_text()
