"""The engine's thread in a server. A step is: schedule, run, record."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from hotcold.engine.activity import Activity
from hotcold.engine.choice import Choice, Piece
from hotcold.engine.engine import Engine
from hotcold.engine.kernel_trials import KernelTrials
from hotcold.engine.kv_pool import KVPool
from hotcold.engine.scheduler import LEAST_CHUNK, Estimate, Job, Part, Scheduler, Step, Work
from hotcold.errors import Error
from hotcold.model.state import SequenceState
from hotcold.model.transformer import Chunk, Transformer

Deliver = Callable[[Choice, Piece], object]
_log = logging.getLogger("hotcold")


class Caches(dict[int, SequenceState]):
    """The memory behind the pool's slots."""

    def __init__(self, transformer: Transformer) -> None:
        self._transformer = transformer

    def allocate(self, slot: int, capacity: int) -> None:
        self[slot] = self._transformer.new_state(capacity)

    def fill(self, source: int, target: int, length: int) -> None:
        self[target] = self[source].fork(length, self[target].capacity)

    def free(self, slot: int) -> None:
        del self[slot]


class Batcher:
    """Other threads may call its public methods, and read its attributes."""

    def __init__(
        self,
        engine: Engine,
        parallel: int,
        kv_tokens: int,
        estimate: Callable[[Work], Estimate] | None,
        counting: bool = False,
    ) -> None:
        self._engine, self._caches = engine, Caches(engine.transformer)
        pool = KVPool(self._caches, kv_tokens, engine.keep_replies)
        # A GPU streams the cold weights once for each step that holds a prompt, however short.
        chunk = max(engine.transformer.chunk_tokens - parallel, LEAST_CHUNK)
        on_cpu = engine.device == "cpu"
        self.scheduler = Scheduler(pool, parallel, estimate, None if on_cpu else chunk)
        self.activity = Activity(engine.transformer, counting)
        self._trials = KernelTrials()
        self._choices: dict[Job, Choice] = {}  # known to the scheduler
        self._changed = threading.Condition()  # guards the next three
        self._wanted: dict[Choice, Deliver] = {}
        self._dirty = self._closed = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """Sequences that are running or waiting."""
        return len(self._wanted)

    def submit(self, choices: Sequence[Choice], deliver: Deliver) -> None:
        """`deliver` is called on the engine's thread, and must return at once."""
        with self._changed:
            for choice in choices:
                choice.submitted, self._wanted[choice] = time.perf_counter(), deliver
            self._dirty = True
            self._changed.notify()

    def cancel(self, choices: Sequence[Choice]) -> None:
        """They take part in no step after the current one, and get no more pieces."""
        with self._changed:
            for choice in choices:
                self._dirty |= self._wanted.pop(choice, None) is not None
            self._changed.notify()

    def abort(self, error: Error) -> None:
        """Ends every sequence with this error."""
        with self._changed:
            for choice in list(self._wanted):
                self._deliver(choice, Piece(error=error))
            self._dirty = True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        step = None
        while self._take_changes(wait=step is None):
            try:
                if step := self.scheduler.plan():
                    self._step(step)
                else:
                    self.activity.settle()
            except Exception as error:  # such as a failed allocation: no client may be left waiting
                self._fail(list(self._choices), error)
                for slot in self.scheduler.pool.idle[:]:
                    self.scheduler.pool.drop(slot)
        self.activity.settle()

    def _take_changes(self, wait: bool) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._dirty or self._closed or not wait)
            if self._closed or not self._dirty:
                return not self._closed
            self._dirty, wanted = False, dict(self._wanted)
        for job, choice in list(self._choices.items()):
            if wanted.pop(choice, None) is None:
                self._end(job)
        for choice in wanted:
            length, engine = len(choice.prompt), self._engine
            # The few spare tokens are for what a chat template puts after the reply.
            most = min(length + choice.max_tokens + 8, engine.context)
            first_output = 0 if choice.echo else length - 1
            sparse_from = engine.transformer.sparse_tokens.start(length)
            job = Job(list(choice.prompt), length, most, sparse_from, first_output)
            self._choices[job] = choice
            self.scheduler.add(job)
        return True

    def _step(self, step: Step) -> None:
        chunks = []
        for job, slot, tokens, outputs in step.parts:
            cache = self._caches[slot.number]
            cache.rewind(len(slot.tokens))
            prompt_length = job.prompt_length if job else slot.capacity
            chunks.append(Chunk(cache, tokens, prompt_length, outputs))
            if job and not (choice := self._choices[job]).started:
                choice.started, choice.cached = time.perf_counter(), len(slot.tokens)
                self.activity.tokens["cached"] += choice.cached
        size = sum(len(chunk.tokens) for chunk in chunks)
        kernel = self._trials.choose(step.kernel, size)
        try:
            self._engine.backend.use(kernel)
            with self.activity.watching(step._replace(kernel=kernel)):
                start = time.perf_counter()
                logits = self._engine.transformer.step(chunks)
                pace = (time.perf_counter() - start) / step.cost
        except Error as error:
            if len(step.parts) > 1:  # the caches are as they were: find whose fault it is
                for part in step.parts:
                    self._step(Step([part]))
            elif job := step.parts[0].job:
                self._fail([job], error)
            else:
                self.scheduler.pool.drop(step.parts[0].slot)
            return
        self._trials.record(step.kernel, size, kernel, pace)
        ends = np.cumsum([part.outputs for part in step.parts])
        for part, rows in zip(step.parts, np.split(logits, ends[:-1]), strict=True):
            self.scheduler.record(part)
            if part.job and part.outputs:
                try:
                    self._advance(part.job, part, rows)
                except Error as error:  # a schema that proved too complex
                    self._fail([part.job], error)

    def _advance(self, job: Job, part: Part, logits: np.ndarray) -> None:
        choice, caught_up = self._choices[job], len(part.slot.tokens) == len(job.tokens)
        if choice.echo and not choice.tokens:
            choice.score_prompt(logits[: len(logits) - caught_up])
        if not caught_up:
            return
        piece = choice.advance(logits[-1], job.tokens)
        job.tokens += choice.tokens[-1:]
        choice.last_token = time.perf_counter()
        choice.first_token = choice.first_token or choice.last_token
        if piece.finish_reason:
            expected: Sequence[int] = job.tokens if len(choice.tokens) > 1 else ()
            if choice.follow_up:
                with suppress(Error):  # a template may refuse a chat that ends with a reply
                    expected = choice.follow_up(choice.text)[: self._engine.context]
            self.activity.settle()
            self._end(job, expected)
        self._deliver(choice, piece)

    def _fail(self, jobs: Sequence[Job], error: Exception) -> None:
        if not isinstance(error, Error):
            _log.error("A step failed", exc_info=error)
        for job in jobs:
            choice = self._choices[job]
            self._end(job)
            # The traceback's frames would keep KV caches alive.
            self._deliver(choice, Piece(error=error.with_traceback(None)))

    def _end(self, job: Job, expected: Sequence[int] = ()) -> None:
        self.scheduler.remove(job, expected)
        del self._choices[job]

    def _deliver(self, choice: Choice, piece: Piece) -> None:
        with self._changed:
            deliver = self._wanted.get(choice)
            if deliver and (piece.finish_reason or piece.error):
                del self._wanted[choice]
            if deliver:
                deliver(choice, piece)
