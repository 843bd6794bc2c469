"""Shares the processor among the engines of loaded models, equally by time.

If they only alternated, a small model would write one token for each step of a large one's prompt,
which takes seconds.
"""

import threading
import time
from collections.abc import Callable


class Turns:
    """Each engine calls it from its own thread, and is known by any object."""

    # On Windows, `monotonic` may tick less often than a small model steps.
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._changed = clock, threading.Condition()
        self._spent: dict[object, float] = {}  # seconds, of the engines that have work
        self._holder: object = None
        self._since = 0.0

    def take(self, engine: object) -> None:
        """Before each step. Waits until no other engine with work has had less time."""
        spent = self._spent
        with self._changed:
            self._end_turn(engine)
            spent.setdefault(engine, min(spent.values(), default=0))  # idling earns no credit
            self._changed.wait_for(
                lambda: self._holder is None and spent[engine] == min(spent.values())
            )
            self._holder, self._since = engine, self._clock()

    def leave(self, engine: object) -> None:
        """For one that has run out of work."""
        with self._changed:
            self._end_turn(engine)
            self._spent.pop(engine, None)

    def _end_turn(self, engine: object) -> None:
        if self._holder is engine:
            self._spent[engine] += self._clock() - self._since
            self._holder = None
        self._changed.notify_all()
