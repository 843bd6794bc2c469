"""Drives an engine for as long as its callers wait, for the Python API."""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterable
from itertools import islice

import numpy as np

from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine, Event
from hotcold.engine.scheduler import Job
from hotcold.engine.step_thread import StepThread
from hotcold.loading.loaded import LoadedModel
from hotcold.system.process import around_fork
from hotcold.weights.budget import REQUEST_BYTES

_PATIENCE = 1  # second, for which a stream that nobody reads keeps its memory from other threads
_RETRY = 0.02  # seconds, between the attempts of a thread that waits for memory


class FairLock:
    """A lock that a waiting thread gets before the one that has just let go can take it again.

    A fork waits for its turn too, so that the child inherits no half-run step and no held lock.
    """

    _all: "weakref.WeakSet[FairLock]" = weakref.WeakSet()
    _registry = threading.Lock()
    _forking: "list[FairLock]" = []

    def __init__(self) -> None:
        # Reentrant, so that Ctrl-C just after it is taken cannot lock its own thread out.
        self._lock, self._next_in_line = threading.RLock(), threading.Lock()
        self.holder: threading.Thread | None = None  # whose turn it is, or was last
        with self._registry:
            self._all.add(self)

    def __enter__(self) -> None:
        with self._next_in_line:
            self._lock.acquire()
        self.holder = threading.current_thread()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    @classmethod
    def before_fork(cls) -> None:
        cls._registry.acquire()
        for each in list(cls._all):
            each._next_in_line.acquire()
            each._lock.acquire()
            cls._forking.append(each)

    @classmethod
    def after_fork(cls) -> None:
        while cls._forking:
            each = cls._forking.pop()
            each._lock.release()
            each._next_in_line.release()
        cls._registry.release()


around_fork(FairLock.before_fork, FairLock.after_fork)


class _Caller:
    """Whoever reads one call's pieces."""

    def __init__(self, lock: FairLock) -> None:
        self._lock = lock
        self.arrive()

    def arrive(self) -> None:
        self._thread, self._left = threading.current_thread(), math.inf

    def leave(self) -> None:
        self._left = time.monotonic()

    def is_returning(self) -> bool:
        """Whether the thread whose turn it is may wait for it. Threads that took each other's
        memory at every turn would never get to the end of a long prompt."""
        if self._thread is self._lock.holder or not self._thread.is_alive():
            return False
        return time.monotonic() < self._left + _PATIENCE


class Inline:
    """Threads take turns by the step. A step runs only the sequences of the caller whose turn it
    is, and all others stay paused, so nothing is generated that nobody has asked for."""

    def __init__(self, model: LoadedModel) -> None:
        self.model, self._lock, self._steps = model, FairLock(), StepThread()
        self._engine = Engine(model, Batching())
        # The garbage collector may close a stream in the middle of a step, on any thread.
        self._abandoned: deque[Choice] = deque()
        # Those whose grammars are compiled, with their bytes. The least recently run are first.
        self._grammars: weakref.WeakKeyDictionary[Choice, int] = weakref.WeakKeyDictionary()

    def announce(self, choice: Choice) -> None:
        """Counts the grammar of a stream that may be held for long before it runs."""
        if choice.request.grammar:
            with self._lock:
                self._bound_grammars([choice])

    def width(self, count: int, longest: int) -> int:
        """How many of `count` sequences run together, if none comes to more than `longest` tokens.
        On a GPU, no more than its KV cache is sure to hold."""
        width = min(count, self._engine.scheduler.parallel)
        if count and self.model.device != "cpu":
            width = min(width, (self.model.options.kv_tokens or self.model.context) // longest)
        return max(width, 1)

    def run(self, choices: Iterable[Choice], width: int = 1) -> Generator[Event, None, None]:
        """Their pieces, until all have ended or the generator is closed. Raises what ends one.

        It takes the next choice only when fewer than `width` are running.
        """
        waiting, caller = iter(choices), _Caller(self._lock)
        running: list[Choice] = []
        try:
            while (new := list(islice(waiting, width - len(running)))) or running:
                running += new
                for event in self._step(caller, running, new, width):
                    if event.piece.error:
                        raise event.piece.error
                    if event.piece.last:
                        running.remove(event.choice)
                    caller.leave()
                    yield event
                    caller.arrive()
        finally:
            caller.leave()
            self._abandoned += running

    def logits(self, tokens: list[int], prompt_length: int) -> np.ndarray:
        """(tokens, vocabulary), exactly as decoding would give them."""
        scheduler, length = self._engine.scheduler, len(tokens)
        out = np.empty((length, self.model.config.vocab_size), np.float32)
        job = Job(tokens, prompt_length, most=length, sparse_from=0, first_output=0)
        job.returning = _Caller(self._lock).is_returning
        steps, done, borrowed = self.model.score(tokens, prompt_length), 0, False
        try:
            while done < length:
                with self._lock:
                    self._cancel_abandoned()
                    borrowed = borrowed or scheduler.borrow(job)
                    while borrowed and done < length:
                        rows = self._steps.run(steps.__next__)
                        out[done : done + len(rows)] = rows
                        done += len(rows)
                        # On a GPU all sequences share one KV cache, so it runs in a single turn.
                        if self.model.device == "cpu":
                            break
                    if done == length:
                        steps.close()  # before another thread's turn needs the slots
                if not borrowed:
                    time.sleep(_RETRY)
        finally:
            steps.close()  # which frees its state
            with self._lock:
                scheduler.repay(job)
                self.model.ram.rest()
        return out

    def _step(
        self, caller: _Caller, running: list[Choice], new: Iterable[Choice], width: int
    ) -> list[Event]:
        engine = self._engine
        with self._lock:
            # The prefix cache keeps as many conversations as ran together, which is usually one.
            engine.scheduler.pool.most_idle = width
            self._cancel_abandoned()
            self._bound_grammars(running)
            try:
                for choice in new:
                    engine.add(choice)
                for choice in running:
                    engine.resume(choice)
                events, waits_for_memory = self._steps.run(engine.step), engine.idle
                if sum(event.piece.last for event in events) == len(running):
                    self.model.ram.rest()  # since no idle step will follow
            finally:
                for choice in running:
                    engine.pause(choice, caller.is_returning)
        if waits_for_memory:
            time.sleep(_RETRY)
        return events

    def _bound_grammars(self, current: list[Choice]) -> None:
        """Those of other streams keep to the budget's part for requests, however many are open."""
        for choice in current:
            if grammar := choice.request.grammar:
                self._grammars.pop(choice, None)
                self._grammars[choice] = grammar.most_bytes(1, len(choice.tokens))
        if not self._grammars:
            return
        excess = sum(self._grammars.values()) - REQUEST_BYTES
        for choice in list(self._grammars):
            if excess > 0 and choice not in current:
                excess -= self._grammars.pop(choice)
                choice.shed_grammar()

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            self._engine.cancel(self._abandoned.popleft())
