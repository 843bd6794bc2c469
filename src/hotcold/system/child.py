"""Calls a function in a process that has limits, and can be lost.

This file is also that process's script, so it imports nothing of hotcold.
"""

import json
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

_LONGEST_RESULT = 1 << 16  # characters


class Limits(NamedTuple):
    memory: int  # bytes
    stack: int  # bytes
    call_seconds: float  # of CPU time, for one call
    total_seconds: float  # of CPU time, after which no further call begins


def call_in_child(function: str, texts: list[str], limits: Limits) -> list[str | None]:
    """What `function`, named as "module:name", gives for the first of `texts`, one at least.
    The last is None if its call broke a limit."""
    child = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps([function, texts, limits], ensure_ascii=False).encode(),
        capture_output=True,
        start_new_session=True,  # Ctrl-C in the terminal is not for this process
    )
    if child.returncode > 0:  # a limit ends it with a signal, so this is no fault of the text
        raise RuntimeError(f"the process for {function} failed: {child.stderr.decode()[-300:]}")
    results = [json.loads(line) for line in child.stdout.splitlines()]
    return results if child.returncode == 0 and results else [*results, None]


def _be_the_child() -> None:
    name, texts, numbers = json.loads(sys.stdin.buffer.read())
    function, limits = pkgutil.resolve_name(name), Limits(*numbers)

    def call_each() -> None:
        for text in texts:
            signal.setitimer(signal.ITIMER_PROF, limits.call_seconds)
            result = function(text)
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(result[:_LONGEST_RESULT]), flush=True)
            if time.process_time() > limits.total_seconds:
                return

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or this is macOS, which has none
        resource.setrlimit(resource.RLIMIT_DATA, (limits.memory, limits.memory))
    threading.stack_size(limits.stack)
    threading.Thread(target=call_each).start()


if __name__ == "__main__":
    _be_the_child()
