"""Compiles a grammar first in a process that can be lost.

llguidance's compiler is recursive native code. A chain of references overflows its stack, and some
patterns take all memory or minutes. Neither can be caught in the process where it happens.
"""

import hashlib
import re
import threading
from collections.abc import Sequence

from hotcold.system.child import Limits, call_in_child

TOO_LARGE = "the schema is too large or too deeply nested to be compiled"

_LIMITS = Limits(
    memory=400 << 20,
    stack=1536 << 10,  # less than any thread of ours has
    call_seconds=0.6,  # not by the clock, so that a busy machine refuses no more than an idle one
    total_seconds=1.0,
)
_MOST_PROCESSES = 8  # for one list. One that is lost, or out of time, leaves the rest to another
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
    sources = dict(zip(digests, grammars, strict=True))
    found = {digest: fault for digest in digests if (fault := _verdicts.get(digest)) is not None}
    for _ in range(_MOST_PROCESSES):
        untried = {digest: source for digest, source in sources.items() if digest not in found}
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
        errors = call_in_child("llguidance:LLMatcher.validate_grammar", grammars, _LIMITS)
    return [TOO_LARGE if error is None else reason_of(error) for error in errors]
