"""Drives an engine on its callers' own threads, for the Python API."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from itertools import islice

import numpy as np

from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine, Event
from hotcold.engine.loaded import LoadedModel


class Turns:
    """A lock that a waiting thread gets before the one that has just let go can take it again.

    A fork waits for its turn too, so that the child inherits no half-run step and no held lock.
    """

    _all: "weakref.WeakSet[Turns]" = weakref.WeakSet()
    _registry = threading.Lock()
    _forking: "list[Turns]" = []

    def __init__(self) -> None:
        # Reentrant, so that Ctrl-C just after it is taken cannot lock its own thread out.
        self._lock, self._next_in_line = threading.RLock(), threading.Lock()
        with self._registry:
            self._all.add(self)

    def __enter__(self) -> None:
        with self._next_in_line:
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    @classmethod
    def before_fork(cls) -> None:
        cls._registry.acquire()
        for turns in list(cls._all):
            turns._next_in_line.acquire()
            turns._lock.acquire()
            cls._forking.append(turns)

    @classmethod
    def after_fork(cls) -> None:
        while cls._forking:
            turns = cls._forking.pop()
            turns._lock.release()
            turns._next_in_line.release()
        cls._registry.release()


os.register_at_fork(
    before=Turns.before_fork, after_in_parent=Turns.after_fork, after_in_child=Turns.after_fork
)


class Inline:
    """Threads take turns by the step. A step runs only the sequences of the caller whose turn it
    is, and all others stay paused, so nothing is generated that nobody has asked for."""

    def __init__(self, model: LoadedModel, parallel: int = Batching.parallel) -> None:
        self.model, self._turns = model, Turns()
        self._engine = Engine(model, Batching(parallel=parallel))
        # The garbage collector may close a stream in the middle of a step, on any thread.
        self._abandoned: deque[Choice] = deque()

    def run(self, choices: Sequence[Choice]) -> Generator[Event, None, None]:
        """Their pieces, until all have ended or the generator is closed. Raises what ends one."""
        waiting, width = iter(choices), self._width(choices)
        running: list[Choice] = []
        try:
            while (new := list(islice(waiting, width - len(running)))) or running:
                running += new
                for event in self._step(running, new, width):
                    if event.piece.error:
                        raise event.piece.error
                    if event.piece.last:
                        running.remove(event.choice)
                    yield event
        finally:
            self._abandoned += running

    def logits(self, tokens: Sequence[int], prompt_length: int) -> np.ndarray:
        """(tokens, vocabulary), exactly as decoding would give them."""
        out = np.empty((len(tokens), self.model.config.vocab_size), np.float32)
        steps, done = self.model.score(tokens, prompt_length), 0
        while done < len(tokens):
            with self._turns:
                self._cancel_abandoned()
                if self.model.device != "cpu":  # where all sequences share one KV cache
                    self._engine.scheduler.pool.drop_idle()
                rows = next(steps)
            out[done : done + len(rows)] = rows
            done += len(rows)
        return out

    def _step(self, running: list[Choice], new: Iterable[Choice], width: int) -> list[Event]:
        engine = self._engine
        with self._turns:
            # The prefix cache keeps as many conversations as ran together, which is usually one.
            engine.scheduler.pool.most_idle = width
            self._cancel_abandoned()
            try:
                for choice in new:
                    engine.add(choice)
                for choice in running:
                    engine.resume(choice)
                return engine.step()
            finally:
                for choice in running:
                    engine.pause(choice)

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            self._engine.cancel(self._abandoned.popleft())

    def _width(self, choices: Sequence[Choice]) -> int:
        """How many run together. On a GPU, no more than its KV cache is sure to hold."""
        width = min(len(choices), self._engine.scheduler.parallel)
        if choices and self.model.device != "cpu":
            longest = max(len(choice.prompt) + choice.max_tokens for choice in choices)
            width = min(width, (self.model.options.kv_tokens or self.model.context) // longest)
        return max(width, 1)
