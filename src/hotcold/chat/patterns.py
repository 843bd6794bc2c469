"""A schema's `pattern`, tried on a short text in this process, where it must not take long."""

import math
import re

import regex

_SECONDS = 0.05  # a pattern can backtrack for ever
_LONGEST, _MOST_REPEATS = 1000, 10_000  # the compiler writes out each repetition that is required
_REPEATS = re.compile(r"\{0*(\d+)")
_VERBOSE = re.compile(r"\(\?[\w-]*x")  # in which a count could be spread out


def holds(text: str, pattern: object) -> bool:
    """Whether `pattern` is found in `text`. True if that cannot be told."""
    if not isinstance(pattern, str) or len(pattern) > _LONGEST or _VERBOSE.search(pattern):
        return True
    if math.prod(int(count) + 1 for count in _REPEATS.findall(pattern)) > _MOST_REPEATS:
        return True
    try:
        return regex.search(pattern, text, timeout=_SECONDS) is not None
    except (regex.error, ValueError, RecursionError, TimeoutError):
        return True
