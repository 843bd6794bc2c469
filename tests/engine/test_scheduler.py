"""The scheduler and the KV pool, on integers alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotcold.engine.kv_pool import KVPool
from hotcold.engine.scheduler import IDLE_TOKENS, STEP_TOKENS, Job, Scheduler
from hotcold.loading.state_sizes import Memory


def linear(work):
    """Reading the weights costs as much as two tokens."""
    return 2 + work.sparse + work.dense


class State:
    """`keys` stand for the KV cache. It can only go back to a multiple of the rig's `stride`."""

    def __init__(self, rig, capacity):
        self.rig, self.capacity, self.tokens, self.keys = rig, capacity, [], []
        held = (*rig.pool.busy, *rig.pool.idle)
        assert capacity + sum(slot.capacity for slot in held) <= rig.size

    def reach(self, length):
        return length - length % self.rig.stride if length < len(self.tokens) else len(self.tokens)

    def mark(self, position):
        """It has its checkpoints anyway."""

    def settle(self):
        """It has nothing to free."""

    def rewind(self, length):
        length = self.reach(length)
        del self.tokens[length:], self.keys[length:]
        return len(self.tokens)

    def grow(self, capacity):
        self.capacity = capacity
        assert (
            sum(slot.capacity for slot in (*self.rig.pool.busy, *self.rig.pool.idle))
            <= self.rig.size
        )

    def fork(self, length, capacity):
        assert length <= min(len(self.tokens), capacity)
        other = State(self.rig, capacity)
        other.tokens, other.keys = self.tokens[:], self.keys[:]
        other.rewind(length)
        return other


class Rig:
    """Plays the engine. A position's keys depend on the token, and on whether it ran sparse."""

    def __init__(self, size=4000, parallel=4, estimate=linear, keep_replies=False, stride=1):
        self.size, self.keep_replies, self.stride, self.steps = size, keep_replies, stride, []
        self.pool = KVPool(lambda capacity: State(self, capacity), size, keep_replies, Memory())
        self.scheduler = Scheduler(self.pool, parallel, estimate)

    def add(self, prompt, reply=3, scored=False):
        length = len(prompt)
        most = min(length + reply + 8, self.size)
        job = Job(list(prompt), length, most, length, 0 if scored else length - 1, object())
        job.reply, job.outputs, job.cached = reply, [], None
        self.scheduler.add(job)
        return job

    def step(self):
        if not (parts := self.scheduler.plan()):
            return False
        assert len(parts) <= self.scheduler.parallel
        self.steps.append({part.job: len(part.tokens) for part in parts})
        for part in parts:
            job, state, cache = part.job, part.slot.state, part.slot.state.keys
            assert part.tokens and len(cache) == part.start and not (job and job.paused)
            cache += self.written(job, part.tokens, part.start)
            state.tokens += part.tokens
            assert len(cache) <= state.capacity
            self.scheduler.record(part)
            if job:
                job.cached = part.start if job.cached is None else job.cached
                assert cache == self.written(job, job.tokens[: len(cache)], 0)
                job.outputs += range(len(cache) - part.outputs, len(cache))
                if len(cache) == len(job.tokens):
                    job.tokens.append(7)
                    if len(job.tokens) == job.prompt_length + job.reply:
                        self.scheduler.remove(job)
                        self.pool.expect(job.owner, job.tokens)
        return True

    def written(self, job, tokens, start):
        sparse = job is not None and not self.keep_replies
        return [(t, sparse and i >= job.sparse_from) for i, t in enumerate(tokens, start)]

    def run(self):
        while self.step():
            assert len(self.steps) < 20_000

    def answer(self, prompt, reply=3):
        job = self.add(prompt, reply)
        self.run()
        return job


def text(seed, length):
    return list(range(1000 * seed, 1000 * seed + length))


EVENT = st.one_of(
    st.tuples(
        st.just("add"),
        st.integers(1, 2),
        st.sampled_from([1, 2, 40, 41, 280]),
        st.sampled_from([0, 5, 30]),
        st.sampled_from([1, 4, 270, 380]),
        st.booleans(),
    ),
    st.tuples(st.sampled_from(["cancel", "pause"]), st.integers(0, 20)),
    st.tuples(st.just("run"), st.sampled_from([1, 3, 260])),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(EVENT, min_size=4, max_size=14),
    st.sampled_from([700, 1000, 1500]),
    st.sampled_from([None, linear]),
    st.booleans(),
    st.sampled_from([1, 16]),
)
def test_any_traffic_ends_within_the_pool_with_the_keys_of_a_lone_run(
    events, size, estimate, keep_replies, stride
):
    rig, jobs = Rig(size, 3, estimate, keep_replies, stride), {}
    for kind, *values in events:
        live = [*rig.scheduler.waiting, *rig.scheduler.running]
        if kind == "add":
            seed, length, sevens, reply, scored = values
            job = rig.add(text(seed, length) + [7] * sevens, reply, scored)
            jobs[job] = job.first_output
        elif kind == "cancel" and live:
            rig.scheduler.remove(job := live[values[0] % len(live)])
            del jobs[job]
        elif kind == "pause" and live:
            job = live[values[0] % len(live)]
            job.paused = not job.paused
        elif kind == "run":
            for _ in range(values[0]):
                rig.step()
    rig.run()
    assert all(job.paused for job in (*rig.scheduler.waiting, *rig.scheduler.running))
    for job in jobs:
        job.paused = False
    rig.run()
    for job, first in jobs.items():
        assert job.outputs == list(range(first, job.prompt_length + job.reply - 1))
    assert rig.pool.room == size and not rig.pool.busy


def test_when_memory_runs_out_the_youngest_gives_way_and_still_finishes():
    rig = Rig(size=1000)
    jobs = [rig.add(text(seed, 20), reply=500) for seed in (1, 2, 3)]
    rig.run()
    assert rig.scheduler.preemptions > 0
    assert [len(job.tokens) for job in jobs] == [520] * 3
    assert sum(step.get(jobs[0], 0) for step in rig.steps) == 519  # the oldest ran only once


@pytest.mark.parametrize("keep_replies", [False, True])
def test_a_reply_is_prefilled_again_when_idle_unless_decoding_wrote_the_same(keep_replies):
    rig = Rig(keep_replies=keep_replies)
    first = rig.answer(text(1, 100), reply=50)
    replayed = [step[None] for step in rig.steps if None in step]
    assert replayed == ([1] if keep_replies else [IDLE_TOKENS, 50 - IDLE_TOKENS])
    assert rig.answer(first.tokens + text(2, 10)).cached == 150
    assert len(rig.pool.idle) == 1


def test_a_new_request_interrupts_that_and_finds_only_what_prefill_wrote():
    rig = Rig()
    first = rig.add(text(1, 100), reply=50)
    while not rig.pool.idle:
        rig.step()
    rig.step()
    assert rig.answer(first.tokens + text(2, 10)).cached == 100 + IDLE_TOKENS


def test_conversations_survive_each_other_and_share_a_system_prompt():
    rig, system = Rig(), text(9, 40)
    chats = [rig.answer(system + text(seed, 200)) for seed in (1, 2, 3)]
    assert [chat.cached for chat in chats] == [0, 40, 40]
    assert [rig.answer(chat.tokens + [5, 6]).cached for chat in chats] == [243] * 3


def test_the_least_recently_used_conversation_goes_first():
    for rig, most in ((Rig(size=500), 32), (Rig(), 2)):
        rig.pool.most_idle = most
        for seed in (1, 2, 1, 3):
            rig.answer(text(seed, 200))
        assert [slot.tokens[0] for slot in rig.pool.idle] == [1000, 3000]


def test_choices_of_one_prompt_prefill_it_once():
    rig = Rig()
    jobs = [rig.add(text(1, 400)) for _ in range(4)]
    rig.run()
    assert [job.cached for job in jobs] == [0, 399, 399, 399]
    assert len(rig.pool.idle) == 1


def test_first_come_fills_a_step_and_look_ahead_spares_those_who_decode():
    sizes = {}
    for estimate in (None, linear):
        rig = Rig(estimate=estimate)
        decoding = rig.add(text(1, 5), reply=100)
        rig.step()
        long, short = rig.add(text(2, 900)), rig.add(text(3, 20))
        rig.step()
        sizes[estimate] = [rig.steps[-1].get(job, 0) for job in (decoding, long, short)]
    assert sizes == {None: [1, STEP_TOKENS, 0], linear: [1, 52, 20]}


def test_a_copy_that_fails_gives_its_memory_back():
    def fail(*_):
        raise MemoryError

    rig = Rig()
    slot = rig.pool.claim([], 100)
    slot.state.grow = fail
    with pytest.raises(MemoryError):
        rig.pool.grow(slot, 200)
    assert rig.pool.room == rig.size - 100 and rig.pool.busy == [slot]


def test_short_prompts_cannot_starve_a_long_one():
    rig = Rig(size=20_000, parallel=8)
    long = rig.add(text(0, 900), reply=1)
    for seed in range(1, 60):
        rig.add(text(seed, 100), reply=1)
        rig.add(text(seed + 100, 100), reply=1)
        rig.step()
    assert long.outputs


def test_prompts_and_decoding_take_turns_where_sharing_a_step_costs_more():
    def costly_union(work):
        return (work.sparse + work.dense) * (10 if work.dense else 1)

    rig = Rig(estimate=costly_union)
    decoding = rig.add(text(1, 5), reply=100)
    rig.step()
    reading = rig.add(text(2, 300))
    for _ in range(4):
        rig.step()
    assert [list(step) for step in rig.steps[1:]] == [[decoding], [reading]] * 2
