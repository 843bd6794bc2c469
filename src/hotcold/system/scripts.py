"""Starts a Python script in a process that the terminal cannot reach."""

import os
import subprocess
import sys
from collections.abc import Mapping
from subprocess import DEVNULL, PIPE


def start_script(
    path: str, variables: Mapping[str, str], keep_errors: bool = False
) -> subprocess.Popen[bytes]:
    """Its standard input and output are pipes. `variables` are added to its environment.

    Ctrl-C in the terminal is not for this process.
    """
    python, environment, flags = sys.executable, {**os.environ, **variables}, 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW  # it then has no part in our console either
        # A virtual environment's python.exe only starts the real one, whose id we need. This is
        # how `multiprocessing` gets past it, and keeps the environment's packages.
        if (real := vars(sys)["_base_executable"]) != python:
            python, environment["__PYVENV_LAUNCHER__"] = real, python
    return subprocess.Popen(
        [python, "-P", path],
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE if keep_errors else DEVNULL,
        env=environment,
        start_new_session=True,  # which Windows ignores
        creationflags=flags,
    )
