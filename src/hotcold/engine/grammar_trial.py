"""Compiles a grammar first in a process that can be lost.

llguidance's compiler is recursive native code. A chain of references overflows its stack, and some
patterns take all memory or minutes. Neither can be caught in the process where it happens.

This file is also that process's script, so it imports nothing of hotcold.
"""

import hashlib
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_CPU_SECONDS = 0.6  # not by the clock, so that a busy machine refuses no more than an idle one
_MEMORY = 400 << 20
_STACK = 1536 << 10  # less than any thread of ours has
_at_once = threading.Semaphore(2)
# An agent sends the same tools with every request. By digest, since a grammar can take megabytes.
_verdicts: dict[bytes, bool] = {}
_MOST_VERDICTS = 1024


def survives(grammar: str) -> bool:
    """Whether the compiler ends within its limits, be it with a result or with an error."""
    digest = hashlib.sha256(grammar.encode()).digest()
    if (verdict := _verdicts.get(digest)) is None:
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        verdict = _verdicts[digest] = _try_in_a_process(grammar)
    return verdict


def _try_in_a_process(grammar: str) -> bool:
    with _at_once:
        trial = subprocess.run(
            [sys.executable, "-P", __file__],
            input=grammar.encode(),
            capture_output=True,
            start_new_session=True,  # Ctrl-C in the terminal is not for this process
        )
    if trial.returncode > 0:  # a limit ends it with a signal, so this is no fault of the grammar
        raise RuntimeError(f"the trial of a grammar failed: {trial.stderr.decode()[-300:]}")
    return trial.returncode == 0


def _try_standard_input() -> None:
    from llguidance import LLMatcher

    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or this is macOS, which has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    threading.stack_size(_STACK)
    threading.Thread(target=LLMatcher.validate_grammar, args=(grammar,)).start()


if __name__ == "__main__":
    _try_standard_input()
