"""The default budget bounds the sequences, and costs a roomy machine nothing."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model, leave_free

import hotcold
from benchmarks.memory.models import MODELS, save
from hotcold.api import load_model
from hotcold.engine import inline, snapshot_budget
from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.request import Request
from hotcold.engine.scheduler import Job
from hotcold.errors import InputError, PromptTooLong
from hotcold.grammar import masks as grammar
from hotcold.grammar.masks import Grammar
from hotcold.grammar.schema import json_rule
from hotcold.loading.options import LoadOptions
from hotcold.parts.delta import DeltaSpec
from hotcold.system.mapping import UNWRITTEN_IS_FREE
from hotcold.weights.budget import GIB

END = 256
DELTA = DeltaSpec(32, 1, 2, 64, 64, taps=4)


def small(part):
    if isinstance(part, DeltaSpec):
        return DELTA
    return replace(part, heads=1, kv_heads=1) if part.kv else part


DENSE, RECURRENT = (MODELS[name].changed(small) for name in ("dense", "recurrent"))


@pytest.fixture(autouse=True)
def only_the_model(monkeypatch):
    count_only_the_model(monkeypatch)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save(DENSE, tmp_path_factory.mktemp("dense") / "model.hotcold")


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return save(RECURRENT, tmp_path_factory.mktemp("recurrent") / "model.hotcold")


def load(path, **options):
    return hotcold.load(path, 1, device="cpu", **options)


def words(seed, count):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def before_each_step(llm, watch):
    step = llm.loaded.transformer.step
    llm.loaded.transformer.step = lambda chunks: (watch(chunks), step(chunks))[1]


def holding(path, tokens):
    """A budget for the whole file and so many tokens."""
    weights = budget_for(path, 0, 0) - budget_for(path, 0, tokens)
    return path.stat().st_size / GIB - weights


@pytest.mark.parametrize("context", [None, 32768])  # for which even the disk leaves no room
def test_the_context_gives_way_to_the_weights_and_says_so(dense, monkeypatch, capsys, context):
    leave_free(monkeypatch, holding(dense, 4800))
    llm = load(dense, context=context, quiet=context is not None)
    assert llm.loaded.ram.store is None and llm.context == 4800
    assert "The context is 4800 tokens" in capsys.readouterr().err
    with pytest.raises(PromptTooLong, match="4800"):
        llm.generate(words(0, 4800))


@pytest.mark.parametrize("kv_tokens", [None, 30_000])
def test_a_context_that_was_named_moves_weights_to_disk(dense, monkeypatch, kv_tokens):
    leave_free(monkeypatch, budget_for(dense, 0.3, 6400))
    assert 4096 < load(dense, quiet=True).context < 6400
    llm = load(dense, context=6400, kv_tokens=kv_tokens, quiet=True)
    assert llm.context == 6400 and llm.loaded.ram.store.tiers.on_disk


def test_a_shortage_shrinks_the_context_and_at_last_names_a_budget(dense, monkeypatch):
    truth = load(dense).generate(words(0, 20), 8).token_ids
    leave_free(monkeypatch, budget_for(dense, 0, 512))
    llm = load(dense, quiet=True)
    assert llm.context == 512 and llm.generate(words(0, 20), 8).token_ids == truth
    leave_free(monkeypatch, budget_for(dense, 0, 224))
    with pytest.raises(InputError, match="too little memory is free") as refusal:
        load(dense)
    least = float(re.search(r"at least ([\d.]+) GiB", str(refusal.value))[1])
    assert load(dense, context=256, ram_budget=least).generate(words(0, 20), 8).token_ids == truth


def test_a_roomy_machine_runs_a_whole_batch_and_never_copies_a_cache(recurrent, monkeypatch):
    leave_free(monkeypatch, 2)
    llm, widths, caches = load(recurrent), [], []
    before_each_step(llm, lambda chunks: widths.append(len(chunks)))
    llm.generate_many([words(seed, 4) for seed in range(8)], 2, ignore_eos=True)
    assert max(widths) == 8 and llm.context == 32768
    before_each_step(llm, lambda chunks: caches.append(chunks[0].state.layers[-1]))
    llm.generate(words(9, 40), 2)
    llm.generate(words(9, 40) + words(10, 400), 2)
    assert all(cache is caches[0] for cache in caches) == UNWRITTEN_IS_FREE


@pytest.mark.parametrize("how", ["chat", "stream"])
def test_threads_that_do_not_fit_wait_and_run_each_token_once(dense, monkeypatch, how):
    prompts = [words(seed, 600) for seed in range(4)]  # of three steps each
    truth = [load(dense).generate(prompt, 3, ignore_eos=True).token_ids for prompt in prompts]
    monkeypatch.setattr(inline, "_PATIENCE", 600)  # so that the clock plays no part
    leave_free(monkeypatch, budget_for(dense, 0, 1024))
    llm, ran, threads = load(dense, quiet=True, speculate="off"), [], set()

    def watch(chunks):
        ran.extend(chunks[0].tokens)
        threads.add(threading.get_ident())
        assert len(ran) <= 4 * 602

    def reply(prompt):
        if how == "chat":
            return llm.generate(prompt, 3, ignore_eos=True).token_ids
        stream = llm.stream(prompt, 3, ignore_eos=True)
        list(stream)
        return stream.result.token_ids

    before_each_step(llm, watch)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, prompts)) == truth
    assert len(threads) == 1  # and so one heap


def test_a_stream_that_nobody_reads_gives_its_memory_up_and_loses_nothing(dense, monkeypatch):
    prompts = [words(seed, 600) for seed in range(3)]
    truth = [load(dense).generate(prompt, 6, ignore_eos=True).text for prompt in prompts]
    monkeypatch.setattr(inline, "_PATIENCE", 0.05)
    leave_free(monkeypatch, budget_for(dense, 0, 1024))
    llm = load(dense, quiet=True)
    streams = [llm.stream(prompt, 6, ignore_eos=True) for prompt in prompts]
    with ThreadPoolExecutor(1) as other:
        firsts = [other.submit(next, streams[0]).result(), next(streams[1]), next(streams[2])]
        assert len(llm._inline._engine.scheduler.running) == 1
        llm.logits(prompts[0], 600)
        assert not llm._inline._engine.scheduler.running
    assert [first + "".join(rest) for first, rest in zip(firsts, streams, strict=True)] == truth


def test_the_least_budget_gives_the_logits_of_a_whole_context(dense):
    llm = load(dense, context=512, ram_budget=budget_for(dense, 0, 512), quiet=True)
    assert np.array_equal(llm.logits(words(0, 512), 9), load(dense).logits(words(0, 512), 9))


def test_a_thread_that_keeps_scoring_lets_another_generate(dense, monkeypatch):
    prompt = words(0, 600)  # of three steps
    truth = load(dense).generate(prompt, 3, ignore_eos=True).token_ids
    monkeypatch.setattr(inline, "_PATIENCE", 600)
    leave_free(monkeypatch, budget_for(dense, 0, 1024))
    llm, ran = load(dense, quiet=True, speculate="off"), []
    scheduler = llm._inline._engine.scheduler
    with ThreadPoolExecutor(1) as other:
        replies = []

        def watch(chunks):
            if not replies:  # it arrives while the first loan is out
                replies.append(other.submit(llm.generate, prompt, 3, ignore_eos=True))
            if scheduler.running:
                ran.extend(chunks[0].tokens)

        before_each_step(llm, watch)
        for _ in range(20):
            llm.logits(words(1, 700), 700)
            if replies[0].done():
                break
        assert replies[0].done() and replies[0].result().token_ids == truth
    assert len(ran) == 602 and not scheduler.pool.loans


def test_a_long_loan_is_not_overtaken_by_short_ones(dense, monkeypatch):
    leave_free(monkeypatch, budget_for(dense, 0, 1024))
    scheduler = load(dense, quiet=True)._inline._engine.scheduler
    first, long, short = (
        Job([0] * size, size, size, 0, 0, returning=lambda: True) for size in (200, 1000, 200)
    )
    assert [scheduler.borrow(job) for job in (first, long, short)] == [True, False, False]
    scheduler.repay(first)
    assert [scheduler.borrow(job) for job in (short, long)] == [False, True]
    scheduler.repay(long)
    assert scheduler.borrow(short)


def test_open_streams_keep_few_grammars_and_lose_nothing(dense, monkeypatch):
    def chat(number, **settings):
        schema = {"enum": [f"{word} number {number}" for word in ("first", "second")]}
        wanted = {"type": "json_schema", "json_schema": {"name": "word", "schema": schema}}
        return llm.chat([{"role": "user", "content": "a"}], response_format=wanted, **settings)

    def compiled():
        return sum(type(each) is Grammar and bool(each._matcher) for each in gc.get_objects())

    monkeypatch.setattr(inline, "REQUEST_BYTES", 600 << 10)  # for two
    monkeypatch.setattr(grammar, "survives", lambda source: True)
    llm = load(dense)
    truth, before = [chat(number).text for number in range(8)], compiled()
    streams = [chat(number, stream=True) for number in range(8)]
    assert compiled() - before <= 4  # a request has one, and its sequence a copy
    firsts = [next(stream) + next(stream) for stream in streams]
    assert compiled() - before <= 4
    assert [first + "".join(rest) for first, rest in zip(firsts, streams, strict=True)] == truth


def test_a_grammar_that_counts_characters_is_renewed_and_still_counts(dense):
    string = load(dense).loaded.grammars.compile({"type": "string", "maxLength": 600}).copy()
    letter, quote = (load(dense).tokenize(text)[0] for text in ("a", '"'))
    string.advance(quote)
    matchers = []
    for _ in range(600):
        assert string.allowed()[letter]
        matchers.append(string._matcher)
        string.advance(letter)
    assert np.flatnonzero(string.allowed()).tolist() == [quote]
    assert len(set(map(id, matchers))) == 3
    assert string.most_bytes(8, 600) > 4 * string.most_bytes(8, 255)  # the copies then part


def test_annotations_add_nothing_to_a_grammar(dense):
    grammars, prose = load(dense).loaded.grammars, {"description": "Long. " * 500, "title": "A"}
    value = {"const": {"title": "kept"}}
    bare = grammars.compile({"properties": {"description": value}})
    annotated = {"properties": {"description": value | prose}} | prose
    assert grammars.compile(annotated).most_bytes(1, 1) == bare.most_bytes(1, 1)
    assert '{"description": {"const": {"title": "kept"}}}' in json_rule(annotated)


def test_scored_prompts_share_the_rows_of_a_step(dense):
    llm = load(dense, context=512, ram_budget=budget_for(dense, 0, 512), quiet=True)
    engine, rows, scored = Engine(llm.loaded, Batching()), [], []
    before_each_step(llm, lambda chunks: rows.append(sum(chunk.outputs for chunk in chunks)))
    for seed in range(4):
        request = Request(words(seed, 70), max_tokens=1, logprobs=0, score_prompt=True)
        engine.add(Choice(request, llm.loaded))
    while (events := engine.step()) or not engine.idle:
        scored += [len(piece.prompt_scores) for _, piece in events]
    assert max(rows) == 32 and scored == [70] * 4


def test_no_step_makes_more_snapshots_than_the_budget_holds(recurrent, monkeypatch):
    prompts = [[t for turn in range(6) for t in (*words([n, turn], 4), END)] for n in range(8)]
    truth = [reply.token_ids for reply in load(recurrent).generate_many(prompts, 3)]
    leave_free(monkeypatch, budget_for(recurrent, 0, 512))
    llm, counts = load(recurrent, quiet=True), []
    pool, step = llm._inline._engine.scheduler.pool, llm.loaded.transformer.step

    def counting(chunks):
        logits = step(chunks)
        held = set().union(*(slot.state.snapshots() for slot in (*pool.idle, *pool.busy)))
        counts.append(len(held) - 2 * len(pool.busy))
        return logits

    llm.loaded.transformer.step = counting
    assert [reply.token_ids for reply in llm.generate_many(prompts, 3)] == truth
    assert 0 < max(counts) <= llm.loaded.ram.shares.snapshots < 6
    assert snapshot_budget.held(pool) < 6


def test_a_long_list_holds_the_requests_of_one_batch(dense):
    def alive(kind):
        return sum(type(each) is kind for each in gc.get_objects())

    def chats():
        messages = [{"role": "user"}]  # one list, changed for each
        for number in range(40):
            messages[0]["content"] = "a" * number
            yield messages

    llm, counts = load(dense), []
    before = alive(Choice), alive(Grammar)
    before_each_step(llm, lambda _: counts or counts.extend([alive(Choice), alive(Grammar)]))
    replies = llm.chat_many(chats(), max_tokens=1, response_format={"type": "json_object"})
    assert [reply.usage.prompt_tokens for reply in replies] == list(range(1, 41))
    assert counts[0] - before[0] <= 8 and counts[1] - before[1] < 20  # each has its own copy


def test_a_bad_input_late_in_a_list_fails_before_any_work(dense):
    llm, steps = load(dense, context=64), []
    before_each_step(llm, steps.append)
    with pytest.raises(PromptTooLong):
        llm.generate_many(iter(["a"] * 30 + ["a" * 64]))
    with pytest.raises(InputError, match="role"):
        llm.chat_many([[{"role": "user", "content": "a"}]] * 30 + [[{"content": "a"}]])
    assert not steps


def test_replicas_divide_what_the_file_leaves(dense, monkeypatch):
    leave_free(monkeypatch, holding(dense, 4 * 4800))
    replica = load_model(dense, LoadOptions(threads=1, device="cpu", replicas=4))
    assert replica.ram.store is None and replica.context == 4800
