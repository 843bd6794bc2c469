"""Keeps the steps of many callers on one thread.

The C allocator gives each thread a heap, and keeps in it what that thread has freed. Steps on
sixteen threads would hold the memory of sixteen steps, although only one runs at a time.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")
_Orders = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class StepThread:
    """Only one thread at a time may use it. Not an executor, which takes no more work once the
    main thread has ended."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def run(self, step: Callable[[], Result]) -> Result:
        """The main thread runs its own, so that Ctrl-C interrupts them."""
        if threading.current_thread() is threading.main_thread():
            return step()
        if not (self._thread and self._thread.is_alive()):  # a fork leaves it behind
            self._orders: _Orders = SimpleQueue()
            self._thread = threading.Thread(
                target=_follow, args=(self._orders,), name="steps", daemon=True
            )
            self._thread.start()
            weakref.finalize(self, self._orders.put, None)
        result: Future[Result] = Future()
        self._orders.put((step, result))
        return result.result()


def _follow(orders: _Orders) -> None:
    while order := orders.get():
        step, result = order
        try:
            result.set_result(step())
        except BaseException as error:
            result.set_exception(error)
        del order, step, result  # which would keep a closed model alive
