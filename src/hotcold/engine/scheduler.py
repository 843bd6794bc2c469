"""Continuous batching: which tokens of which sequences run in the next step. Only integers."""

from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from hotcold.engine.kv_pool import LEAST_COPY, KVPool, Slot, shared_length

STEP_TOKENS = 264  # of prompts in a step: two panels of the matrix product, and little memory
IDLE_TOKENS = 32  # in a step that prefills a reply again, which a new request must wait out
LEAST_CHUNK = 16  # fewer prompt tokens would not repay reading every row
PATIENCE = 24  # prompts may delay a token by the cost of this many lone decoding steps
HEADROOM = 256  # tokens that a slot has beyond the prompt, before it must grow


class Work(NamedTuple):
    """All that the cost of a step depends on."""

    sparse: int = 0  # tokens that skip rows
    dense: int = 0
    outputs: int = 0  # tokens that need logits
    positions: int = 0  # that all the tokens together attend to


class Estimate(NamedTuple):
    cost: int  # in any unit
    kernel: str  # "sparse", "dense" or "automatic"


@dataclass(eq=False)
class Job:
    """One sequence. Whoever takes its last logits appends a token, or finishes it."""

    tokens: list[int]
    prompt_length: int
    most: int  # tokens that it can come to, at most the pool's size
    sparse_from: int  # the first position at which selectors apply
    first_output: int  # the first position whose logits are still wanted
    arrival: int = field(default_factory=count().__next__)
    cached: int | None = None  # tokens found in the prefix cache, once it has started
    due: int = 0  # on the scheduler's clock: when its prompt would end if it ran alone


class Part(NamedTuple):
    """The tokens that follow those in a slot. Without a job, a reply to prefill again."""

    job: Job | None
    slot: Slot
    tokens: list[int]
    outputs: int


class Step(NamedTuple):
    parts: list[Part]
    kernel: str = "automatic"
    cost: int = 1  # as estimated


def work_of(parts: Sequence[Part]) -> Work:
    sparse = dense = outputs = positions = 0
    for job, slot, tokens, wanted in parts:
        start, size = len(slot.tokens), len(tokens)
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
        estimate: Callable[[Work], Estimate] | None = None,
        chunk: int | None = None,
    ) -> None:
        """`chunk` fixes the prompt tokens in a step, for a device on which fewer cost as much."""
        self.pool, self.parallel, self._estimate = pool, parallel, estimate
        self._most, self._least = chunk or STEP_TOKENS, chunk or LEAST_CHUNK
        self._idle = chunk or IDLE_TOKENS
        self.waiting: list[Job] = []  # in order of arrival
        self.running: dict[Job, Slot] = {}
        self.preemptions = 0
        self._clock = 0  # tokens prefilled
        self._prompts_turn = False

    def add(self, job: Job) -> None:
        insort(self.waiting, job, key=_arrival)

    def remove(self, job: Job, expected: Sequence[int] = ()) -> None:
        """Ends a job, at any stage. `expected` is how its conversation's next prompt may begin."""
        if job in self.running:
            self.pool.release(self.running[job], expected)
            del self.running[job]
        else:
            self.waiting.remove(job)

    def plan(self) -> Step | None:
        """None if there is nothing to do."""
        if self._make_room():
            self._admit()
        fitting = (job for job, slot in self.running.items() if len(job.tokens) <= slot.capacity)
        jobs = sorted(fitting, key=_arrival)
        if not jobs:
            slot = next((slot for slot in reversed(self.pool.idle) if slot.pending), None)
            return Step([Part(None, slot, slot.pending[: self._idle], 0)]) if slot else None
        decoding = [self._part(job, 1) for job in jobs if self._left(job) == 1]
        reading = [job for job in jobs if self._left(job) > 1]
        if self._estimate:
            return self._look_ahead(decoding, reading, self._estimate)
        parts, budget = decoding, self._most
        for job in reading:
            if budget:
                parts.append(self._part(job, budget))
                budget -= len(parts[-1].tokens)
        return Step(parts)

    def record(self, part: Part) -> None:
        """Notes that a part has run."""
        job, slot, tokens, _ = part
        slot.tokens += tokens
        if job is None:
            del slot.pending[: len(tokens)]
        else:
            job.first_output = max(job.first_output, len(slot.tokens))
            self._clock += len(tokens) * (len(tokens) > 1)

    def _look_ahead(
        self, decoding: list[Part], reading: list[Job], estimate: Callable[[Work], Estimate]
    ) -> Step:
        """A prompt's tokens widen the union of rows to all of them. So they join a step only as
        far as those who await its tokens can bear, and only if sharing the step is cheaper."""

        def cost(*parts: Part) -> int:
            return estimate(work_of(parts)).cost if parts else 0

        allowance = PATIENCE * estimate(Work(sparse=1, outputs=1)).cost
        limit = cost(*decoding) + allowance if decoding else None
        prompts: list[Part] = []
        budget = self._most
        # Short prompts overtake a long one, but only with as many tokens as it has.
        for job in sorted(reading, key=lambda job: job.due):
            size = min(budget, self._left(job))
            if limit is not None:
                fits = bisect_right(
                    range(1, size + 1),
                    limit,
                    key=lambda n, job=job: cost(*decoding, *prompts, self._part(job, n)),  # type: ignore[misc]
                )
                size = min(size, max(fits, 0 if prompts else self._least))
            if size:
                prompts.append(self._part(job, size))
                budget -= size
            if size < self._left(job):
                break
            limit = limit or cost(*prompts) + allowance
        parts = decoding + prompts
        if cost(*parts) > cost(*decoding) + cost(*prompts):
            parts = prompts if self._prompts_turn else decoding
            self._prompts_turn = not self._prompts_turn
        expected = estimate(work_of(parts))
        return Step(parts, expected.kernel, expected.cost)

    def _make_room(self) -> bool:
        """Grows the slots that are full. False if a job must wait for memory.

        The oldest job never waits: it takes the memory of the youngest, whose tokens are later
        run again, with the same result.
        """
        all_fit = True
        for job in sorted(self.running, key=_arrival):
            slot = self.running.get(job)
            if slot is None or len(job.tokens) <= slot.capacity:
                continue
            capacity = _capacity(job)
            if slot.capacity + capacity > self.pool.size:  # it could never be copied
                self._preempt(job)
                continue
            while capacity > self.pool.room and job is min(self.running, key=_arrival):
                self._preempt(max(self.running, key=_arrival))
            if capacity <= self.pool.room:
                self.running[job] = self.pool.grow(slot, capacity)
            else:
                all_fit = False
        return all_fit

    def _preempt(self, job: Job) -> None:
        self.remove(job)
        self.add(job)
        self.preemptions += 1

    def _admit(self) -> None:
        for job in self.waiting[: self.parallel - len(self.running)]:
            if _capacity(job) > self.pool.room:
                return  # nobody overtakes it, or it might never start
            exact = len(job.tokens) if self.pool.keep_replies else job.prompt_length
            prefix = job.tokens[: min(exact, job.first_output)]
            if self._is_coming(prefix):
                continue
            slot = self.pool.claim(prefix, len(job.tokens), _capacity(job))
            slot.prompt_length = job.prompt_length
            self.waiting.remove(job)
            self.running[job] = slot
            job.cached = len(slot.tokens) if job.cached is None else job.cached
            job.due = self._clock + self._left(job)

    def _is_coming(self, prefix: list[int]) -> bool:
        """Whether a running job is about to prefill much more of this than is cached."""
        lengths = [
            min(shared_length(job.tokens, prefix), job.prompt_length)
            for job, slot in self.running.items()
            if len(slot.tokens) < job.prompt_length
        ]
        return bool(lengths) and max(lengths) >= self.pool.find(prefix)[1] + LEAST_COPY

    def _left(self, job: Job) -> int:
        return len(job.tokens) - len(self.running[job].tokens)

    def _part(self, job: Job, size: int) -> Part:
        slot = self.running[job]
        start = len(slot.tokens)
        tokens = job.tokens[start : start + size]
        return Part(job, slot, tokens, max(0, start + len(tokens) - job.first_output))


def _arrival(job: Job) -> int:
    return job.arrival


def _capacity(job: Job) -> int:
    """Slots grow by half, so that copying them costs a constant time a token."""
    length = len(job.tokens)
    return min(job.most, length + max(HEADROOM, length // 2 * (length > job.prompt_length)))
