"""Continuous batching: which tokens of which sequences run in the next step. Only integers."""

import sys
from bisect import bisect_right, insort
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from hotcold.engine.kv_pool import LEAST_COPY, KVPool, Slot, shared_length
from hotcold.model.state import SequenceState
from hotcold.placement.steps import Work

STEP_TOKENS = 264  # of prompts in a step: two panels of the matrix product, and little memory
IDLE_TOKENS = 32  # in a step that prefills a reply again, which a new request must wait out
LEAST_CHUNK = 16  # fewer prompt tokens would not repay reading every row
PATIENCE = 24  # prompts may delay a token by the cost of this many lone decoding steps
HEADROOM = 256  # tokens that a slot has beyond the prompt, before it must grow


Estimate = Callable[[Work], float]  # a step's cost, in any unit
Restore = Generator[None, None, None]  # brings a state ahead without running it, a piece at a time


@dataclass(eq=False)
class Job:
    """One sequence. Whoever takes its last logits appends a token, or removes it."""

    tokens: list[int]
    prompt_length: int
    most: int  # tokens that it can come to, at most the pool's size
    sparse_from: int  # the first position at which selectors apply
    first_output: int  # the first position whose logits are still wanted
    owner: object = None  # what `KVPool.expect` will know its slot by
    paused: bool = False  # it takes part in no step, and gives way to any job that needs memory
    # Whether a paused job is about to go on. It then gives way only to older ones.
    returning: Callable[[], bool] = lambda: False
    arrival: int = field(default_factory=count().__next__)
    due: int = 0  # on the scheduler's clock: when its prompt would end if it ran alone


class Span(NamedTuple):
    """A sequence's tokens in a step. Without a job, they are of a reply to prefill again."""

    job: Job | None
    slot: Slot
    start: int  # the first one's position, which follows those in the slot
    tokens: list[int]
    outputs: int  # how many of the last ones need logits

    @property
    def kind(self) -> str:
        if self.job is None:
            return "replay"
        return "decode" if self.start >= self.job.prompt_length else "prefill"


def work_of(spans: Sequence[Span]) -> Work:
    sparse = dense = outputs = positions = 0
    for job, _, start, tokens, wanted in spans:
        size = len(tokens)
        whole = size if job is None else min(size, max(0, job.sparse_from - start))
        sparse, dense, outputs = sparse + size - whole, dense + whole, outputs + wanted
        positions += size * (2 * start + size + 1) // 2
    return Work(sparse, dense, outputs, positions)


class Scheduler:
    """Looks ahead with `estimate`. Without one, prompts fill each step in order of arrival."""

    def __init__(
        self,
        pool: KVPool,
        parallel: int,
        estimate: Estimate | None = None,
        chunk: int | None = None,
        most_outputs: int = sys.maxsize,
    ) -> None:
        """`chunk` fixes the prompt tokens in a step, for a device on which fewer cost as much.
        `most_outputs` bounds the rows of logits in a step, and is `parallel` at least."""
        self._most_outputs = most_outputs
        self.pool, self.parallel, self._estimate = pool, parallel, estimate
        self._most, self._least = chunk or STEP_TOKENS, chunk or LEAST_CHUNK
        self._idle = chunk or IDLE_TOKENS
        self.waiting: list[Job] = []  # in order of arrival
        self.running: dict[Job, Slot] = {}
        # Says how a state can get more of a prefix than the pool gave it.
        self.restorer: Callable[[SequenceState, list[int]], Restore | None] | None = None
        self.restoring: dict[Job, Restore] = {}  # running jobs, which take no part in steps yet
        self._borrowers: dict[Job, bool] = {}  # and whether each has its loan yet
        self.preemptions = 0
        self._clock = 0  # tokens prefilled
        self._prompts_turn = False

    def add(self, job: Job) -> None:
        insort(self.waiting, job, key=_arrival)

    def remove(self, job: Job) -> None:
        """Ends a job, at any stage."""
        if job in self.waiting:
            self.waiting.remove(job)
        if restore := self.restoring.pop(job, None):
            restore.close()
        if slot := self.running.pop(job, None):
            self.pool.release(slot)

    def plan(self) -> list[Span]:
        """The next step, which is empty if there is nothing to do."""
        if self._make_room() and self.waiting:
            self._admit()
        ready = (job for job in self._active() if job not in self.restoring)
        jobs = [job for job in ready if self._fits(job)][: self.parallel]
        if not jobs:
            return [] if self.restoring else self._replay()
        decoding = [self._span(job, 1) for job in jobs if self._left(job) == 1]
        if len(decoding) == len(jobs):
            return decoding
        reading = [job for job in jobs if self._left(job) > 1]
        if self._estimate:
            return self._within_outputs(self._look_ahead(decoding, reading, self._estimate))
        spans, budget = decoding, self._most
        for job in reading:
            if budget:
                spans.append(self._span(job, budget))
                budget -= len(spans[-1].tokens)
        return self._within_outputs(spans)

    def restore_some(self) -> bool:
        """Does a piece of the oldest restore. Returns whether that one has more to do."""
        job, restore = next(iter(self.restoring.items()))
        for _ in restore:
            return True
        del self.restoring[job]
        job.due = self._clock + self._left(job)
        return False

    def borrow(self, job: Job) -> bool:
        """Takes memory of the pool for a job that runs outside it, unless that job must wait for
        memory, or would overtake one that does. Only while every other job is paused."""
        self._borrowers[job] = False
        short = [*self.waiting, *(other for other in self.running if not self._fits(other))]
        short += [other for other, has_loan in self._borrowers.items() if not has_loan]
        overtakes = any(other.arrival < job.arrival and other.returning() for other in short)
        if not overtakes and self._take_memory(job, active=[]):
            self.pool.lend(self._capacity(job))
            self._borrowers[job] = True
        return self._borrowers[job]

    def repay(self, job: Job) -> None:
        """Ends a job's loan, or its wait for one."""
        if self._borrowers.pop(job, False):
            self.pool.loans.remove(self._capacity(job))

    def record(self, span: Span) -> None:
        """Notes that a span has run, so that its slot holds its tokens."""
        job, slot, tokens = span.job, span.slot, span.tokens
        if job is None:
            del slot.pending[: len(tokens)]
            if not slot.pending:
                slot.state.settle()
            return
        job.first_output = max(job.first_output, len(slot.tokens))
        if len(tokens) > 1:
            self._clock += len(tokens)

    def _replay(self) -> list[Span]:
        for slot in reversed(self.pool.idle):
            if slot.pending and self.pool.fits(slot.capacity):
                self.pool.grow(slot, slot.capacity)
                return [Span(None, slot, len(slot.tokens), slot.pending[: self._idle], outputs=0)]
        return []

    def _within_outputs(self, spans: list[Span]) -> list[Span]:
        """Prompts that are scored share a step's rows of logits. Every span may have one."""
        kept, left = [], self._most_outputs - len(spans)
        for span in spans:
            outputs = min(span.outputs, 1 + left)
            left -= max(outputs - 1, 0)
            tokens = span.tokens[: len(span.tokens) - span.outputs + outputs]
            kept.append(span._replace(tokens=tokens, outputs=outputs))
        return kept

    def _look_ahead(
        self, decoding: list[Span], reading: list[Job], estimate: Estimate
    ) -> list[Span]:
        """A prompt's tokens widen the union of rows to all of them. So they join a step only as
        far as those who await its tokens can bear, and only if sharing the step is cheaper."""

        def cost(spans: list[Span]) -> float:
            return estimate(work_of(spans)) if spans else 0

        def tokens_within(limit: float, job: Job, most: int) -> int:
            def cost_with(size: int) -> float:
                return cost([*decoding, *prompts, self._span(job, size)])

            return bisect_right(range(1, most + 1), limit, key=cost_with)

        allowance = PATIENCE * estimate(Work(sparse=1, outputs=1))
        limit = cost(decoding) + allowance if decoding else None
        prompts: list[Span] = []
        budget = self._most
        # Short prompts overtake a long one, but only with as many tokens as it has.
        for job in sorted(reading, key=lambda job: job.due):
            size = min(budget, self._left(job))
            if limit is not None:
                least = 0 if prompts else self._least
                size = min(size, max(tokens_within(limit, job, size), least))
            if size:
                prompts.append(self._span(job, size))
                budget -= size
            if size < self._left(job):
                break
            limit = limit or cost(prompts) + allowance
        if cost(decoding + prompts) <= cost(decoding) + cost(prompts):
            return decoding + prompts
        self._prompts_turn = not self._prompts_turn
        return decoding if self._prompts_turn else prompts

    def _make_room(self) -> bool:
        """Grows the slots that are full. False if a job must wait for memory.

        The oldest job never waits: it takes the memory of the youngest, whose tokens are later
        run again, with the same result.
        """
        all_fit = True
        for job in self._active():
            if job not in self.running or self._fits(job):
                continue
            oldest, *younger = self._active()
            if self._take_memory(job, younger if job is oldest else []):
                self.pool.grow(self.running[job], self._capacity(job))
            else:
                all_fit = False
        return all_fit

    def _take_memory(self, job: Job, active: Sequence[Job]) -> bool:
        """Makes room for a job's next capacity, if paused jobs and then the `active` ones can give
        enough. The youngest give first."""
        capacity, own = self._capacity(job), self.running.get(job)
        if self.pool.fits(capacity, without=[own]):
            return True
        paused = [
            other
            for other in sorted(self.running, key=_arrival)
            if other.paused and (other.arrival > job.arrival or not other.returning())
        ]
        givers = [*active, *paused]
        if not self.pool.fits(capacity, without={own, *map(self.running.get, givers)}):
            return False
        while not self.pool.fits(capacity, without=[own]):
            self._preempt(givers.pop())
        return True

    def _preempt(self, job: Job) -> None:
        self.remove(job)
        self.add(job)
        self.preemptions += 1

    def _admit(self) -> None:
        seats = max(0, self.parallel - len(self._active()))
        for job in [job for job in self.waiting if not job.paused or job.returning()][:seats]:
            if job.paused or not self._take_memory(job, active=[]):
                return  # nobody overtakes it, or it might never start
            exact = len(job.tokens) if self.pool.keep_replies else job.prompt_length
            prefix = job.tokens[: min(exact, job.first_output)]
            if self._is_coming(prefix):
                continue
            slot = self.pool.claim(prefix, self._capacity(job))
            slot.owner, slot.prompt_length = job.owner, job.prompt_length
            self.running[job] = slot
            self.waiting.remove(job)
            job.due = self._clock + self._left(job)
            if self.restorer and (restore := self.restorer(slot.state, prefix)):
                self.restoring[job] = restore

    def _is_coming(self, prefix: list[int]) -> bool:
        """Whether a running job is about to prefill much more of this than is cached. If so, it
        is asked to keep a checkpoint where the two part."""
        lengths = {}
        for job in self._active():
            slot = self.running[job]
            if len(slot.tokens) < job.prompt_length:
                length = min(shared_length(job.tokens, prefix), job.prompt_length)
                if length > len(slot.tokens):
                    lengths[slot] = length
        if not lengths or max(lengths.values()) < self.pool.find(prefix)[1] + LEAST_COPY:
            return False
        slot = max(lengths, key=lengths.__getitem__)
        slot.state.mark(lengths[slot])
        return True

    def _active(self) -> list[Job]:
        """The jobs that have a slot and are not paused, in order of arrival."""
        return sorted([job for job in self.running if not job.paused], key=_arrival)

    def _fits(self, job: Job) -> bool:
        return len(job.tokens) <= self.running[job].capacity

    def _left(self, job: Job) -> int:
        return len(job.tokens) - len(self.running[job].tokens)

    def _span(self, job: Job, size: int) -> Span:
        slot = self.running[job]
        start = len(slot.tokens)
        end = min(start + size, max(start, job.first_output) + self._most_outputs)
        tokens = job.tokens[start:end]
        return Span(job, slot, start, tokens, max(0, start + len(tokens) - job.first_output))

    def _capacity(self, job: Job) -> int:
        """Slots grow by half, so that copying them costs a constant time a token."""
        length = len(job.tokens)
        growth = length // 2 if length > job.prompt_length else 0
        return min(job.most, length + max(HEADROOM, growth))


def _arrival(job: Job) -> int:
    return job.arrival
