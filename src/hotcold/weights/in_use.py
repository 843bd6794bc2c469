"""The experts that a step is computing. Their shelves stay mapped until that layer is done."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

_LONGEST_LAYER = 10  # seconds of waiting for one, in case its step has stalled


class _Layer(NamedTuple):
    keys: np.ndarray
    thread: int
    done: threading.Event


class InUse:
    """One thread at a time runs layers, and any may use the rest meanwhile."""

    def __init__(self) -> None:
        self._running: _Layer | None = None
        self._lagging: _Layer | None = None  # the last that had experts shed under it

    @contextmanager
    def layer(self, keys: np.ndarray) -> Iterator[None]:
        running = _Layer(keys, threading.get_ident(), threading.Event())
        try:
            self._running = running
            yield
        finally:
            self._running = None
            running.done.set()

    def current(self) -> list[int]:
        return layer.keys.tolist() if (layer := self._running) else []

    def note_shed(self, keys: Collection[int]) -> None:
        """Once no further layer can find these in the cache."""
        if (layer := self._running) and not set(layer.keys.tolist()).isdisjoint(keys):
            self._lagging = layer

    def wait_for_shed(self) -> None:
        """Until no other thread computes with experts that were shed."""
        if (layer := self._lagging) and layer.thread != threading.get_ident():
            layer.done.wait(_LONGEST_LAYER)
