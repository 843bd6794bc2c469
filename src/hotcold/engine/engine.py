"""The one generation loop. A step is: schedule, run, record.

An engine has no thread and no lock of its own. The Python API drives it inline (`inline.py`), and
the server on a thread (`server/batcher.py`).
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotcold.engine import snapshot_budget
from hotcold.engine.activity import Activity
from hotcold.engine.choice import Choice, Piece
from hotcold.engine.drafter import Guess
from hotcold.engine.kv_pool import KVPool
from hotcold.engine.prompt_cache.cache import PromptCache
from hotcold.engine.scheduler import LEAST_CHUNK, Estimate, Job, Scheduler, Span
from hotcold.engine.speculation import Speculator
from hotcold.errors import Error
from hotcold.loading.loaded import LoadedModel
from hotcold.model.checkpoints import MOST_CHECKPOINTS, CheckpointRule
from hotcold.model.state import CacheFull, SequenceState
from hotcold.model.transformer import Chunk
from hotcold.model.windows import WINDOW_CHECKPOINTS
from hotcold.system.mapping import UNWRITTEN_IS_FREE
from hotcold.system.memory import release_freed_memory
from hotcold.weights.lending import needed

_TURN_END = 8  # spare tokens in a slot, for what a chat template puts after the reply


class Event(NamedTuple):
    choice: Choice
    piece: Piece


@dataclass(frozen=True, kw_only=True)
class Batching:
    parallel: int = 8  # sequences in a step
    kv_tokens: int | None = None  # the size of the KV pool, which the RAM budget bounds anyway
    kept_back: int = 0  # bytes of the budget's spare ones that the pool must leave to the caller
    estimate: Estimate | None = None  # for the scheduler to look ahead with
    count_firings: bool = False
    may_draft: bool = True  # if the model was loaded to speculate
    prompt_cache: int | None = None  # bytes on disk for the prompts of all models; None keeps none


class Engine:
    """Only one thread at a time may call its methods."""

    def __init__(self, model: LoadedModel, batching: Batching) -> None:
        self.model, transformer = model, model.transformer
        shares = model.ram.shares
        parallel = min(batching.parallel, transformer.most_sequences or sys.maxsize, shares.outputs)
        self._snapshots = shares.snapshots
        chunk = None
        # Both bring in the cold weights for any prompt, however short.
        if model.device != "cpu" or model.ram.store:
            chunk = max(transformer.chunk_tokens - parallel, LEAST_CHUNK)
        pool = _new_pool(model, batching)
        self.scheduler = Scheduler(pool, parallel, batching.estimate, chunk, shares.outputs)
        self.activity = Activity(transformer, batching.count_firings)
        self._on_disk = None
        if batching.prompt_cache is not None:
            self._on_disk = PromptCache(model, self.scheduler, self.activity, batching.prompt_cache)
        self._traffic = model.ram.traffic()
        self.idle = True  # whether the last step found nothing to do
        self._ended = self._unbalanced = False
        self._running = 0  # sequences that had a slot in the last step
        self._speculator = Speculator() if model.speculates and batching.may_draft else None
        self._jobs: dict[Choice, Job] = {}
        self._choices: dict[Job, Choice] = {}
        model.ram.rest()

    def add(self, choice: Choice) -> None:
        length = len(choice.prompt)
        job = Job(
            tokens=list(choice.prompt),
            prompt_length=length,
            most=min(self.model.context, length + choice.max_tokens + _TURN_END),
            sparse_from=self.model.transformer.sparse_tokens.start(length),
            first_output=0 if choice.request.score_prompt else length - 1,
            owner=choice.key,
        )
        self._jobs[choice], self._choices[job] = job, choice
        self.scheduler.add(job)

    def cancel(self, choice: Choice) -> None:
        """Ends it, unless it has ended. What it has computed joins the prefix cache."""
        if job := self._jobs.pop(choice, None):
            self.scheduler.remove(job)
            del self._choices[job]
            self._ended = True

    def pause(self, choice: Choice, returning: Callable[[], bool] = lambda: False) -> None:
        """It sits out the steps until `resume`. Others may take its memory meanwhile, in which
        case its tokens are later run again, with the same result. See `Job.returning`."""
        if job := self._jobs.get(choice):
            job.paused, job.returning = True, returning

    def resume(self, choice: Choice) -> None:
        if job := self._jobs.get(choice):
            job.paused = False

    def expect(self, choice: Choice, tokens: Sequence[int]) -> None:
        """Says how the prompt that follows a finished choice will begin. Steps that have nothing
        else to do will prefill what the prefix cache lacks of it."""
        pool = self.scheduler.pool
        try:
            pool.expect(choice.key, tokens[: self.model.context])
        except (Error, MemoryError):  # there is no memory to look ahead with
            pool.drop_idle()

    def step(self) -> list[Event]:
        """Runs one batch. A failure ends the sequences that it concerns, with their last piece."""
        events: list[Event] = []
        try:
            spans = self.scheduler.plan()
            # Once after each request, and then on for as long as there is nothing else to do.
            if self._ended or (self._unbalanced and not spans):
                self._ended, self._unbalanced = False, self.model.transformer.rebalance()
            self.idle = not (spans or self._unbalanced)
            with needed(self._beside_steps()):
                if self._on_disk:
                    self.idle = self.idle and not self._on_disk.busy
                    self._on_disk.work(stepping=bool(spans))
                if self._snapshots:
                    self._bound_snapshots(spans)
                if spans:
                    self._run(spans, events)
            if self.idle:
                self.model.ram.rest()
        except Exception as error:  # such as a failed allocation: nobody may be left waiting
            self.idle, pool = False, self.scheduler.pool
            if not (isinstance(error, CacheFull) and pool.idle):
                active = [choice for choice, job in self._jobs.items() if not job.paused]
                events += (self._fail(choice, error) for choice in active)
            pool.drop_idle()
        return events

    def close(self) -> None:
        """Writes what the prompt cache still lacks."""
        if self._on_disk:
            self._on_disk.close()

    def _beside_steps(self) -> int:
        """Bytes that the running sequences may take at once, outside the model's own step: for
        their grammars, and for what comes back from the prompt cache."""
        if not self.model.ram.experts:
            return 0
        _, cache, running = self.scheduler.pool.memory
        size = sum(cache(len(job.tokens)) + running for job in self.scheduler.restoring)
        for job in self.scheduler.running:
            choice = self._choices[job]
            if not job.paused and (grammar := choice.request.grammar):
                size += grammar.most_bytes(1, len(choice.tokens))
        return size

    def _bound_snapshots(self, spans: list[Span]) -> None:
        for span in spans:
            span.slot.state.plan(span.tokens, _prompt_length(span))
        snapshot_budget.enforce(self.scheduler.pool, self._snapshots, [s.slot for s in spans])
        # Snapshots lie in the heap, and KV caches, which may get a sequence's share, outside it.
        running, self._running = self._running, len(self.scheduler.running)
        if self._running < running:
            release_freed_memory()

    def _run(self, spans: list[Span], events: list[Event], may_draft: bool = True) -> None:
        start = time.perf_counter()
        choices = [self._choices[span.job] for span in spans if span.job]
        for span, choice in zip(spans, choices, strict=False):  # a replay runs alone
            if not choice.started:
                choice.started, choice.usage.cached_tokens = start, span.start
                self.activity.tokens["cached"] += span.start
        speculator = self._speculator if may_draft and all(map(_decodes_one, spans)) else None
        drafts: list[list[int]] = [[] for _ in spans]
        if speculator:
            guesses = list(map(_guesses, spans, choices))
            drafts = speculator.choose([choice.key for choice in choices], guesses)
        chunks = list(map(_chunk, spans, drafts))
        try:
            logits = self._forward(spans, chunks, choices)
        except Error as error:
            self._find_fault(spans, any(drafts), error, events)
            return
        if speculator:
            speculator.record(sum(map(len, drafts)), time.perf_counter() - start)
        if self._on_disk:
            self._on_disk.after_step(spans, time.perf_counter() - start)
        reading = [choice for choice in choices if not choice.tokens]
        first = 0
        for span, draft, chunk in zip(spans, drafts, chunks, strict=True):
            rows = logits[first : first + chunk.outputs]
            first += len(rows)
            if span.job and span.outputs:
                self._take(span.job, span, draft, rows, chunk.candidates, events)
            else:
                self.scheduler.record(span)
        seconds = time.perf_counter() - start
        for choice in choices:
            if choice in reading:
                choice.usage.prefill_seconds += seconds
            else:
                choice.usage.decode_seconds += seconds

    def _forward(self, spans: list[Span], chunks: list[Chunk], choices: list[Choice]) -> np.ndarray:
        if decoding := self.activity.begin(spans):
            logits, reads = self.model.decode(chunks, choices[0].usage.decode_steps)
            if reads:
                for choice in choices:
                    choice.reads.add(reads)
        else:
            logits = self.model.step(chunks)
        self.activity.end(spans)
        if self.model.ram.store:
            # From the last step's end, since layers are read ahead between steps too.
            before, self._traffic = self._traffic, self.model.ram.traffic()
            traffic = self._traffic.since(before)
            for choice in choices:
                choice.reads.add_traffic(traffic, decoding, sharers=len(choices))
        return logits

    def _find_fault(
        self, spans: list[Span], drafted: bool, error: Error, events: list[Event]
    ) -> None:
        """A step that fails leaves every state as it was, so its spans can be tried alone, and
        without the guesses, which may be to blame."""
        pool = self.scheduler.pool
        if isinstance(error, CacheFull) and pool.idle:
            pool.drop_idle()  # the next step tries again
        elif len(spans) > 1 or drafted:
            for span in spans:
                self._run([span], events, may_draft=False)
        elif job := spans[0].job:
            events.append(self._fail(self._choices[job], error))
        else:
            pool.drop(spans[0].slot)

    def _take(
        self,
        job: Job,
        span: Span,
        draft: list[int],
        logits: np.ndarray,
        candidates: list[np.ndarray],
        events: list[Event],
    ) -> None:
        """Hands a span's logits to its sequence, as far as its draft proves right."""
        choice = self._choices[job]
        caught_up = span.start + len(span.tokens) >= len(job.tokens)
        if choice.request.score_prompt and not choice.tokens:
            choice.score_prompt(logits[:-1] if caught_up else logits)
        pieces: list[Piece] = []
        if caught_up:
            # The token that a row gives is compared with the guess that the next row assumed.
            for row, guess in enumerate([*draft, None], len(logits) - 1 - len(draft)):
                likeliest = candidates[row] if candidates else None
                pieces.append(self._advance(job, choice, logits[row], likeliest))
                if pieces[-1].last or job.tokens[-1] != guess:
                    break
        if draft:
            accepted = len(pieces) - 1
            span.slot.state.rewind(span.start + len(span.tokens) + accepted)
            choice.usage.drafted_tokens += len(draft)
            choice.usage.accepted_tokens += accepted
            self.activity.count_draft(len(draft), accepted)
        self.scheduler.record(span)
        if pieces and pieces[-1].last:
            self.activity.settle()
            self.cancel(choice)
        events += (Event(choice, piece) for piece in pieces)

    def _advance(
        self, job: Job, choice: Choice, logits: np.ndarray, candidates: np.ndarray | None
    ) -> Piece:
        try:
            piece = choice.advance(logits, job.tokens, candidates)
        except Error as error:  # a schema that proved too complex
            return Piece(error=error)
        job.first_output = len(job.tokens)
        job.tokens += choice.tokens[-1:]
        choice.last_token = time.perf_counter()
        if choice.first_token:
            choice.usage.decode_steps += 1
        else:
            choice.first_token = choice.last_token
        return piece

    def _fail(self, choice: Choice, error: Exception) -> Event:
        self.cancel(choice)
        return Event(choice, Piece(error=error))


def _new_pool(model: LoadedModel, batching: Batching) -> KVPool:
    shares, rule = model.ram.shares, None
    if model.config.slides or shares.snapshots:
        most = min(MOST_CHECKPOINTS, shares.snapshots)
        most = WINDOW_CHECKPOINTS if model.config.slides else most
        rule = CheckpointRule(frozenset(model.ends), model.keep_replies, most=most)

    def new_state(capacity: int) -> SequenceState:
        state = model.transformer.new_state(capacity)
        state.checkpoints.rule = rule
        return state

    memory = shares.pool._replace(total=shares.pool.total - batching.kept_back)
    size = batching.kv_tokens
    # Addresses count against `ulimit -v`, so whoever sets a limit gets no more than is needed.
    reserved = model.context if shares.roomy and not size and UNWRITTEN_IS_FREE else 0
    if size is None and model.device != "cpu":  # where all sequences share one KV cache
        size = max(model.options.kv_tokens or 0, model.context)
    return KVPool(new_state, size or sys.maxsize, model.keep_replies, memory, reserved)


def _prompt_length(span: Span) -> int:
    """A reply that is prefilled again counts as a prompt, however long it is."""
    return span.job.prompt_length if span.job else span.slot.capacity


def _chunk(span: Span, draft: list[int]) -> Chunk:
    outputs = span.outputs + len(draft)
    return Chunk(span.slot.state, span.tokens + draft, _prompt_length(span), outputs)


def _decodes_one(span: Span) -> bool:
    """Whether it is a sequence's newest token, and no prompt or preempted reply."""
    return span.kind == "decode" and len(span.tokens) == span.outputs == 1


def _guesses(span: Span, choice: Choice) -> list[Guess]:
    """No more than its slot has room for, and than could still be used."""
    room = span.slot.capacity - span.start - 1
    wanted = choice.max_tokens - len(choice.tokens) - 1
    return choice.drafter.guesses(min(room, wanted)) if choice.drafter else []
