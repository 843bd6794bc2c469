"""Fills the cache of experts in the background, so that no token waits for that."""

import threading
import weakref
from collections.abc import Callable

from hotcold.system.process import around_fork
from hotcold.weights.disk import Disk
from hotcold.weights.expert_cache import ExpertCache

# One reads while the other checks what it has read. A step's reads can find no more than these
# on the disk before them.
_THREADS = 2
_PATIENCE = 0.05  # seconds of giving way, after which a thread looks whether it is to stop
_LONGEST_STOP = 5  # seconds; the garbage collector may ask on a thread that holds up the others
_MOST_FAILURES = 16  # then the file is at fault, and not a few of its experts


class Filler:
    """Its threads live only while there is something to read. Any thread may call it."""

    _all: "weakref.WeakSet[Filler]" = weakref.WeakSet()

    def __init__(self, cache: ExpertCache, disk: Disk) -> None:
        self._cache, self._disk = cache, disk
        self.has_memory: Callable[[], bool] = lambda: True  # asked before each read
        self._threads: list[threading.Thread] = []
        self._stopped = self._paused = False
        self._failures = 0
        self._all.add(self)

    def wake(self) -> None:
        """Whenever the cache may have gained room. Only one thread at a time may call this."""
        if self._may_go_on() and self._cache.has_room:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            for _ in range(_THREADS - len(self._threads)):
                thread = threading.Thread(target=self._fill, name="filler", daemon=True)
                thread.start()
                self._threads.append(thread)

    def wait(self, seconds: float | None = None) -> None:
        """Until there is nothing left to read."""
        if threading.current_thread() not in (threads := self._threads[:]):
            for thread in threads:
                thread.join(seconds)

    def stop(self) -> None:
        """For good. It waits only for the reads that are under way."""
        self._stopped = True
        self.wait(_LONGEST_STOP)

    def _may_go_on(self) -> bool:
        return not (self._stopped or self._paused) and self._failures < _MOST_FAILURES

    def _fill(self) -> None:
        while self._may_go_on():
            try:
                if self._disk.give_way(_PATIENCE) and not (
                    self.has_memory() and self._cache.fill_one()
                ):
                    return
            except Exception:  # a step that needs that expert reads it again, and reports it
                self._failures += 1

    @classmethod
    def pause_all(cls) -> None:
        """A forked child would wait for ever for a read in flight. The next step wakes them."""
        for filler in list(cls._all):
            filler._paused = True
            filler.wait()
            filler._paused = False


around_fork(before=Filler.pause_all)
