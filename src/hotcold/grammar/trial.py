"""Compiles a grammar first in a process that can be lost.

llguidance's compiler is recursive native code. A chain of references overflows its stack, and some
patterns take all memory or minutes. Neither can be caught in the process where it happens.

This file is also that process's script, so it imports nothing of hotcold.
"""

import hashlib
import json
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

TOO_LARGE = "the schema is too large or too deeply nested to be compiled"

_CPU_SECONDS = 0.6  # not by the clock, so that a busy machine refuses no more than an idle one
_MEMORY = 400 << 20
_STACK = 1536 << 10  # less than any thread of ours has
# For one list of grammars. A process that is lost, or takes so long, leaves the rest to another.
_MOST_PROCESSES, _CPU_SECONDS_OF_A_PROCESS = 8, 1.0
_SOURCE_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| (?s:.*)")
_at_once = threading.Semaphore(2)
# An agent sends the same tools with every request. By digest, since a grammar can take megabytes.
_verdicts: dict[bytes, str] = {}
_MOST_VERDICTS = 4096


def survives(grammar: str) -> bool:
    """Whether the compiler ends within its limits, be it with a result or with an error."""
    return faults_of([grammar]) != [TOO_LARGE]


def faults_of(grammars: Sequence[str]) -> list[str]:
    """Why each cannot be compiled, or "" if it can. One process tries many."""
    digests = [hashlib.sha256(grammar.encode()).digest() for grammar in grammars]
    found = {digest: fault for digest in digests if (fault := _verdicts.get(digest)) is not None}
    for _ in range(_MOST_PROCESSES):
        untried = {
            d: grammar for d, grammar in zip(digests, grammars, strict=True) if d not in found
        }
        if not untried:
            break
        tried = dict(zip(untried, _try_in_a_process(list(untried.values())), strict=False))
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        _verdicts.update(tried)
        found.update(tried)
    return [found.get(digest, TOO_LARGE) for digest in digests]


def reason_of(error: object) -> str:
    """The compiler's error, without the place in the Lark source, which the user never saw."""
    return " ".join(_SOURCE_PLACE.sub("", str(error)).split())[:300]


def _try_in_a_process(grammars: list[str]) -> list[str]:
    """The faults of the first of them, one at least."""
    with _at_once:
        trial = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps(grammars, ensure_ascii=False).encode(),
            capture_output=True,
            start_new_session=True,  # Ctrl-C in the terminal is not for this process
        )
    if trial.returncode > 0:  # a limit ends it with a signal, so this is no fault of the grammar
        raise RuntimeError(f"the trial of a grammar failed: {trial.stderr.decode()[-300:]}")
    faults = [json.loads(line) for line in trial.stdout.splitlines()]
    return faults if trial.returncode == 0 and faults else [*faults, TOO_LARGE]


def _try_standard_input() -> None:
    from llguidance import LLMatcher

    def try_each() -> None:
        for grammar in grammars:
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            error = LLMatcher.validate_grammar(grammar)
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(reason_of(error)), flush=True)
            if time.process_time() > _CPU_SECONDS_OF_A_PROCESS:
                return

    grammars = json.loads(sys.stdin.buffer.read())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or this is macOS, which has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    threading.stack_size(_STACK)
    threading.Thread(target=try_each).start()


if __name__ == "__main__":
    _try_standard_input()
