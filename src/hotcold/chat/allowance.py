"""The time and the text that one rendering of a chat template may take.

Jinja's sandbox keeps a template from the system, but lets it loop for ever or fill the memory.
Each bound grows with the conversation, and is far above what a real template needs.
"""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

# Each is for any conversation, and then more for each of its characters.
SECONDS = 2.0, 30e-6  # of processor time, so that a busy machine refuses nothing
_LARGEST = 1 << 20, 32  # characters in one value
_TOTAL = 1 << 26, 8192  # in all values: a template may copy its whole text for each message
_ROUGH = 16  # a size that is foreseen may be this many times the true one
_TEXTS = str, bytes
_VIEWS = type({0: 0}.keys()), type({0: 0}.values()), type({0: 0}.items())
_COLLECTIONS = dict, list, tuple, set, *_VIEWS


class Exceeded(Exception):
    pass


class Allowance:
    """Of the thread that makes it. Most renderings end before the conversation is measured."""

    def __init__(self, conversation: object) -> None:
        self._conversation = conversation
        self._started, self._next_look = time.thread_time(), time.monotonic() + SECONDS[0]
        self._largest, self._total, self._made = _LARGEST[0], _TOTAL[0], 0

    def tick(self) -> None:
        if (now := time.monotonic()) > self._next_look:  # this clock is the cheaper to read
            allowed = SECONDS[0] + SECONDS[1] * self._characters
            if (left := allowed - (time.thread_time() - self._started)) < 0:
                raise Exceeded(f"it runs for more than {allowed:.0f} seconds")
            self._next_look = now + left

    def made(self, value: T) -> T:
        self.charge(len(value) if isinstance(value, str) else size_of(value, self.tick))
        return value

    def charge(self, size: int) -> None:
        self._made += size
        if size > self._largest or self._made > self._total or time.monotonic() > self._next_look:
            self.tick()
            self.require(size)
            if self._made > self._total:
                raise Exceeded("it builds too much text")

    def foresee(self, size: int) -> None:
        """Before a step that could take all memory at once."""
        self.require(size // _ROUGH)

    def require(self, size: int) -> None:
        if size > self._largest or self._made > self._total:
            self._largest, self._total = (a + b * self._characters for a, b in (_LARGEST, _TOTAL))
            if size > self._largest:
                raise Exceeded("it builds too much text")

    @cached_property
    def _characters(self) -> int:
        return size_of(self._conversation)


def size_of(value: Any, tick: Callable[[], None] = lambda: None) -> int:
    """Roughly the characters that printing it would give. A part counts each time that it occurs,
    since a list that holds another twice takes no memory until it is printed."""
    size, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, _TEXTS):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() ** 2 // 256  # as the time to divide it grows
        elif isinstance(item, _COLLECTIONS):
            tick()
            size += 2 * len(item)
            waiting += (*item, *item.values()) if isinstance(item, dict) else item
    return size
