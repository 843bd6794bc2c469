"""Regular expressions of a schema or of a model's files, which must not take long here."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import regex

from hotcold.errors import ModelError

T = TypeVar("T")

_SECONDS = 0.05  # a pattern can backtrack for ever
MODEL_SECONDS = 5.0  # for a model's own, whose failure ends a reply. All threads' time counts
_LONGEST, _MOST_REPEATS = 1000, 10_000  # the compiler writes out each repetition that is required
_REPEATS = re.compile(r"\{0*(\d+)")
_VERBOSE = re.compile(r"\(\?[\w-]*x")  # in which a count could be spread out


class ModelPattern:
    """One of a `response_template`, in which a dot matches a line's end too."""

    def __init__(self, pattern: str) -> None:
        self._compiled = regex.compile(pattern, regex.DOTALL)

    def search(self, text: str, start: int = 0, partial: bool = False) -> regex.Match[str] | None:
        return self._within_time(self._compiled.search, text, start, partial=partial)

    def match(self, text: str, start: int = 0, partial: bool = False) -> regex.Match[str] | None:
        return self._within_time(self._compiled.match, text, start, partial=partial)

    def all_in(self, text: str) -> list[regex.Match[str]]:
        return self._within_time(lambda **limit: list(self._compiled.finditer(text, **limit)))

    def _within_time(self, find: Callable[..., T], *args: Any, **named: Any) -> T:
        try:
            return find(*args, **named, timeout=MODEL_SECONDS)
        except TimeoutError:
            raise ModelError("a pattern of the model's response_template takes too long") from None


def is_small(pattern: str) -> bool:
    """Whether it compiles in little time and memory."""
    if len(pattern) > _LONGEST or _VERBOSE.search(pattern):
        return False
    return math.prod(int(count) + 1 for count in _REPEATS.findall(pattern)) <= _MOST_REPEATS


def holds(text: str, pattern: object) -> bool:
    """Whether `pattern` is found in `text`. True if that cannot be told."""
    if not isinstance(pattern, str) or not is_small(pattern):
        return True
    try:
        return regex.search(pattern, text, timeout=_SECONDS) is not None
    except (regex.error, ValueError, RecursionError, TimeoutError):
        return True
