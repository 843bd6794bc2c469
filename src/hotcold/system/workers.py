"""Threads that share out NumPy's work, most of which lets go of the interpreter's lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_pool: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("pool", default=None)


@contextmanager
def working_on(threads: int) -> Iterator[None]:
    """Within the block, `in_threads` uses this many."""
    with ThreadPoolExecutor(threads, "hotcold-worker") as executor:
        token = _pool.set((executor, threads) if threads > 1 else None)
        try:
            yield
        finally:
            _pool.reset(token)
            executor.shutdown(cancel_futures=True)


def thread_share() -> int:
    """The threads that the caller may keep busy. A worker has only itself."""
    pool = _pool.get()
    return pool[1] if pool else 1


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, with only a few results ahead of the caller. In a worker, it is `map`."""
    if (pool := _pool.get()) is None:
        yield from map(function, items)
        return
    executor, threads = pool
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            context = copy_context()  # NumPy keeps its way of treating overflow there
            context.run(_pool.set, None)
            running.append(executor.submit(context.run, function, item))
            if len(running) > 2 * threads:  # so that a slow item leaves no thread idle
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:  # after a failure, no work may outlast what it reads
        wait([future for future in running if not future.cancel()])


def for_each(function: Callable[[T], object], items: Iterable[T]) -> None:
    """`in_threads`, for a function that leaves its results in place."""
    if isinstance(items, Sized) and len(items) == 1:  # handing it over would only take time
        function(*items)
    else:
        deque(in_threads(function, items), maxlen=0)
