"""How the work of preparing is shared among cores."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

from hotcold.system.workers import working_on


@contextmanager
def using_cores(threads: int) -> Iterator[None]:
    """BLAS gets one, since its own threads spin while they wait, and change how sums round."""
    with threadpool_limits(1, "blas"), working_on(threads):
        yield
