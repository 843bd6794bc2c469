"""Prompts on disk: what a new engine finds, what is written, and that no logit ever changes."""

import gc
import shutil
import weakref

import pytest
from stored_prompts import END, MIXERS, Recorded, ask, files, load, run, save, start, words

from hotcold.engine.prompt_cache import cache
from hotcold.engine.prompt_cache.blocks import BLOCK
from hotcold.engine.prompt_cache.folder import root
from hotcold.model.windows import most_held
from hotcold.server.batcher import Batcher

SYSTEM = [*words(1, 300), END]
PROMPT = [*SYSTEM, *words(2, 400), END, 5, 6]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return {kind: save(kind, folder / f"{kind}.hotcold") for kind in MIXERS}


@pytest.fixture
def never_between_steps(monkeypatch):
    """As on a disk that is far too slow."""
    monkeypatch.setattr(cache, "WRITING_SHARE", 0)


@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
@pytest.mark.parametrize("kind", MIXERS)
def test_a_new_engine_goes_on_from_the_longest_stored_prefix(packed, kind, kv_cache):
    model = load(packed[kind], kv_cache=kv_cache)
    assert ask(start(model), PROMPT).cached == 0
    engine = start(model)
    assert ask(engine, PROMPT).cached == engine.activity.tokens["restored"] == len(PROMPT) - 1
    assert engine.activity.tokens["prefill"] == 1 and engine.activity.stored_bytes == 0
    assert ask(start(model), [*SYSTEM, *words(3, 40)]).cached == len(SYSTEM)
    assert ask(start(model), [*PROMPT[:-2], *words(4, 40)]).cached == len(PROMPT) - 2


@pytest.mark.parametrize("kind", MIXERS)
def test_prompts_may_part_anywhere_and_a_recurrent_model_learns_where(packed, kind):
    model = load(packed[kind])
    ask(start(model), PROMPT)
    found = [ask(start(model), PROMPT[:445] + words(seed, 30)).cached for seed in (3, 4)]
    assert found == [len(SYSTEM) if model.config.snapshot_bytes else 445, 445]


@pytest.mark.parametrize("kind", MIXERS)
def test_the_disk_adds_to_what_ram_has_and_only_then_is_read(packed, kind):
    model = load(packed[kind])
    ask(start(model), PROMPT)
    engine = start(model)
    ask(engine, [*SYSTEM, *words(3, 40)])
    assert ask(engine, PROMPT).cached == len(PROMPT) - 1
    assert engine.activity.tokens["restored"] == len(PROMPT) - 1  # the system prompt only once
    assert ask(engine, PROMPT).cached == len(PROMPT) - 1
    assert engine.activity.tokens["restored"] == len(PROMPT) - 1


def test_the_closest_of_many_prompts_with_one_beginning_is_found(packed):
    model = load(packed["attention"])
    engine = start(model)
    for seed in range(12):
        engine.add(Recorded(model, PROMPT[:270] + words(seed, 90), 1))
    run(engine)
    assert ask(start(model), PROMPT[:270] + words(7, 90)[:75] + [1] * 9).cached == 345


@pytest.mark.parametrize("sparsity", [0, 0.3])
@pytest.mark.parametrize("kind", ["attention", "sliding", "hybrid"])
def test_a_reply_is_stored_only_as_prefill_would_write_it(packed, kind, sparsity):
    model = load(packed[kind], sparsity=sparsity)
    engine = start(model)
    reply = ask(engine, SYSTEM, tokens=230).choice
    turn = [*SYSTEM, *reply.tokens, END]
    cached = ask(start(model), [*turn, 7]).cached
    assert cached <= len(SYSTEM) if sparsity else cached >= 2 * BLOCK

    reply = ask(engine, other := words(5, 300), tokens=40).choice
    engine.expect(reply, turn := [*other, *reply.tokens, END])
    run(engine)
    assert ask(start(model), [*turn, 7, 8]).cached == len(turn)


def test_closing_in_the_middle_of_a_sparse_reply_stores_only_its_prompt(packed):
    model = load(packed["attention"])
    (engine := start(model)).add(choice := Recorded(model, SYSTEM, 50))
    run(engine, lambda: len(choice.tokens) > 40)
    engine.close()
    assert ask(start(model), [*SYSTEM, *choice.tokens]).cached == len(SYSTEM)


def test_a_window_that_slid_out_before_it_could_be_written_is_not_stored(packed):
    model, prompt = load(packed["sliding"]), words(1, 1500)
    ask(engine := start(model), prompt)
    shutil.rmtree(root())
    ask(engine, [*prompt, 7])  # which stores again what RAM still has
    assert files("*.window") and ask(start(model), [*prompt[:700], 8]).cached < 700


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
def test_the_next_turn_writes_only_its_new_tokens(packed, kind):
    model, first = load(packed[kind]), words(1, 5 * BLOCK + 20)
    ask(start(model), first)
    before = {path: path.stat().st_ino for path in files("*.keys")}
    ask(start(model), [*first, *words(2, 100)])
    after = {path: path.stat().st_ino for path in files("*.keys")}
    assert len(before) == len(after) == 6 and len(before.items() & after.items()) == 5


def test_a_long_conversation_gets_few_snapshots(packed):
    turns = [token for seed in range(45) for token in (*words(seed, 39), END)]
    ask(start(load(packed["hybrid"])), [*turns, 5, 6])
    assert 4 <= len(files("*.snapshot") + files("*.shared")) <= 7


def test_a_restore_holds_no_more_of_a_window_than_running_does(packed, never_between_steps):
    model, prompt = load(packed["sliding"]), words(1, 2000)
    ask(start(model), prompt)
    assert ask(engine := start(model), prompt).cached == len(prompt) - 1
    sliding = engine.scheduler.pool.idle[0].state.layers[0]
    assert 32 * sliding.reshape(len(sliding), -1).any(axis=1).sum() <= most_held(70)
    # Those pages were written before they slid out, and are not believed to be in RAM.
    assert ask(engine, [*prompt[:900], *words(2, 20)]).cached == 900


@pytest.mark.parametrize("parting", [[], PROMPT[:40]], ids=["evicted", "rewound"])
def test_a_slot_is_written_before_the_pool_reuses_it(packed, parting, never_between_steps):
    model = load(packed["attention"])
    engine = start(model, kv_tokens=800)
    ask(engine, PROMPT, settle=False)
    assert not files()
    ask(engine, [*parting, *words(3, 700)], settle=False)
    assert ask(start(model), PROMPT).cached == len(PROMPT) - 1


def test_a_prompt_is_written_while_its_reply_runs(packed, monkeypatch):
    monkeypatch.setattr(cache, "WRITING_SHARE", 1e9)
    model = load(packed["hybrid"])
    (engine := start(model)).add(choice := Recorded(model, PROMPT, 50))
    run(engine, lambda: len(choice.tokens) == 2)
    assert ask(start(model), PROMPT).cached == len(PROMPT) - 1


def test_closing_writes_the_rest_and_keeps_nothing_alive(packed, never_between_steps):
    model = load(packed["hybrid"])
    ask(engine := start(model), PROMPT, settle=False)
    assert not files()
    held = [weakref.ref(one) for one in (model, engine.scheduler.pool.idle[0].state)]
    engine.idle = True  # so that only closing writes
    gc.disable()
    try:
        Batcher(engine).close()
        del engine, model
        assert [one() for one in held] == [None, None]
    finally:
        gc.enable()
    assert ask(start(load(packed["hybrid"])), PROMPT).cached == len(PROMPT) - 1


def test_a_stream_goes_on_during_a_restore_which_others_share(packed, monkeypatch):
    model = load(packed["attention"])
    ask(start(model), PROMPT)
    engine, stream = start(model), Recorded(model, words(3, 5), 50)
    monkeypatch.setattr(cache, "LEAST_READING", 0)
    monkeypatch.setattr(cache.time, "perf_counter", lambda: 1.0)  # so, one file between steps
    twins = [Recorded(model, PROMPT), Recorded(model, PROMPT)]
    for choice in (stream, *twins):
        engine.add(choice)
    run(engine, lambda: engine.activity.tokens["restored"])
    assert len(stream.tokens) > len(PROMPT) // BLOCK
    run(engine)
    assert engine.activity.tokens["restored"] == len(PROMPT) - 1
    assert twins[0].logits == twins[1].logits and twins[1].usage.cached_tokens == len(PROMPT) - 1


@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_a_cancelled_restore_leaves_a_sound_state(packed, kind, monkeypatch):
    model = load(packed[kind])
    ask(start(model), PROMPT)
    ask(engine := start(model), [*SYSTEM, 9])
    monkeypatch.setattr(cache, "LEAST_READING", 0)
    engine.add(choice := Recorded(model, PROMPT))
    engine.step()
    assert engine.scheduler.restoring
    engine.cancel(choice)
    assert ask(engine, [*SYSTEM, *words(3, 300)]).cached == len(SYSTEM)


def test_nothing_is_created_when_it_is_off_or_for_a_tiny_prompt(packed):
    model = load(packed["attention"])
    ask(start(model, limit=None), PROMPT)
    ask(start(model), PROMPT[:200])
    assert not root().exists()
