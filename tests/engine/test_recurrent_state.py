"""A recurrent model in the engine: what is prefilled again, and that no reply ever changes."""

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from nemotron_families import create_nemotron
from qwen4_families import create_qwen4
from recurrent_families import create_recurrent
from tiny_transformers import save_model

import hotcold
from hotcold.engine import snapshot_budget
from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.request import Request
from hotcold.engine.sampler import Sampling, Steering
from hotcold.engine.speculation import Speculator
from hotcold.errors import ModelError
from hotcold.model.checkpoints import INTERVAL, MOST_CHECKPOINTS, CheckpointRule, Checkpoints
from hotcold.model.transformer import Chunk
from hotcold.parts.common.snapshots import REPLAYABLE, Snapshots

END = 2  # of a turn


def words(seed, count):
    return np.random.default_rng(seed).integers(3, 290, count).tolist()


def prose(seed, count):
    """One token a letter."""
    return "".join(np.random.default_rng(seed).choice(list("QXZJ"), count))


SOURCES = {
    "DeltaNet": lambda: create_recurrent("qwen3_5_text"),
    "Mamba-2": lambda: create_nemotron("latent", hybrid_override_pattern="MEM*"),
    "n-grams": lambda: create_qwen4("qwen4_exp"),
}


@pytest.fixture(scope="module", params=SOURCES)
def packed(request, tmp_path_factory):
    folder = save_model(SOURCES[request.param](), tmp_path_factory.mktemp("recurrent"))
    (text := folder / "calibration.txt").write_text(" ".join(map(str, words(0, 160))))
    return hotcold.prepare(folder, folder / "m.hotcold", text=text, threads=1, quiet=True)


@pytest.fixture(scope="module")
def model(packed):
    return hotcold.load(packed, threads=1, sparsity=0.3).loaded


def request(prompt, tokens=6, seed=0, **more):
    sampling = Sampling(temperature=1, seed=seed)
    return Request(
        prompt, max_tokens=tokens, sampling=sampling, logprobs=2, ignore_eos=True, **more
    )


def finish(engine, *requests):
    """Each one's pieces, which hold its log-probabilities, and its usage."""
    pieces = {Choice(one, engine.model): [] for one in requests}
    for choice in pieces:
        engine.add(choice)
    while (events := engine.step()) or not engine.idle:
        for choice, piece in events:
            pieces[choice].append(piece)
    return [(found, choice.usage) for choice, found in pieces.items()]


def prefilled(engine, *requests):
    """The number of tokens for each, whose replies must be those of a cold run."""
    results = finish(engine, *requests)
    for one, (pieces, _) in zip(requests, results, strict=True):
        assert pieces == finish(Engine(engine.model, Batching()), one)[0][0]
    return [len(one.prompt) - r[1].cached_tokens for one, r in zip(requests, results, strict=True)]


@pytest.mark.parametrize("sparsity", [0, 0.3])
def test_a_conversation_prefills_only_what_is_new(packed, sparsity):
    def ask(llm, *texts):
        roles = ("user", "assistant") * 2
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        return llm.chat(messages, 8, ignore_eos=True, logprobs=2)

    def new_tokens(*texts):
        warm, cold = ask(llm, *texts), ask(hotcold.load(packed, 1, sparsity=sparsity), *texts)
        assert (warm.token_ids, warm.logprobs) == (cold.token_ids, cold.logprobs)
        return warm.usage.prompt_tokens - warm.usage.cached_tokens

    llm, first, long = hotcold.load(packed, 1, sparsity=sparsity), prose(1, 400), prose(2, 500)
    marks = new_tokens(first) - 400  # the template's tokens around one exchange, about
    assert new_tokens(first) == 1
    assert new_tokens(first, "Q", long) <= 500 + marks + 4
    assert new_tokens(first, "Q", long) == 1
    assert new_tokens(first, "Q", long[:-1] + "?") <= INTERVAL + marks  # edited at its end
    assert new_tokens(first, "Q", "?") <= 1 + marks + 1  # and from its start


def test_choices_and_shared_beginnings_are_prefilled_once(model):
    engine, prompt = Engine(model, Batching(kv_tokens=4000)), words(1, 150)
    assert prefilled(engine, *(request(prompt, seed=seed) for seed in range(3))) == [150, 1, 1]
    others = [request(words(2, 100) + words(seed, 20)) for seed in range(3, 6)]
    assert prefilled(engine, *others) == [120, 20, 20]
    # The first to part from a cached prompt between its checkpoints leaves one there.
    late = [request(prompt[:90] + words(seed, 10)) for seed in (6, 7)]
    assert [prefilled(engine, one) for one in late] == [[100], [10]]


def test_preemption_changes_no_reply(model):
    engine = Engine(model, Batching(kv_tokens=600))
    prefilled(engine, *(request(words(seed, 30), 290) for seed in (1, 2)))
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("sparsity", [0, 0.3])
def test_wrong_guesses_are_taken_back_without_running_a_token_again(packed, sparsity, monkeypatch):
    monkeypatch.setattr(Speculator, "cost", lambda *_: 1)  # so that the clock plays no part
    few = Steering(logit_bias=dict.fromkeys([70, 71, 72], 12))
    # Of two with one prompt, only the last to end would stay in the cache.
    firsts = [
        request([seed + 5, *[70, END, 71, 72] * 3], 50, seed, steering=few) for seed in (1, 2)
    ]
    replies, turns = {}, {}
    for mode in ("off", "auto"):
        loaded = hotcold.load(packed, 1, sparsity=sparsity, speculate=mode).loaded
        engine = Engine(loaded, Batching(kv_tokens=4000))
        replies[mode] = [pieces for pieces, _ in finish(engine, *firsts)]
        assert engine.activity.tokens["decode"] == 2 * 49
        reply = [score.token for piece in replies[mode][0] for score in piece.scores]
        [(pieces, usage)] = finish(engine, request([*firsts[0].prompt, *reply, 5]))
        turns[mode] = pieces, usage.cached_tokens
    assert engine.activity.drafted_tokens > engine.activity.accepted_tokens > 0
    assert replies["auto"] == replies["off"] and turns["auto"] == turns["off"]


def test_a_cancelled_prompt_keeps_what_it_had_run(model):
    engine, long = Engine(model, Batching()), request(words(1, 400))
    engine.add(choice := Choice(long, model))
    engine.step()
    engine.cancel(choice)
    assert prefilled(engine, long) == [400 - model.transformer.chunk_tokens]


def test_the_pool_bounds_its_snapshots_and_spares_the_latest_conversation(model, monkeypatch):
    monkeypatch.setattr(model.ram, "shares", model.ram.shares._replace(snapshots=6))
    engine = Engine(model, Batching(kv_tokens=4000))
    for seed in range(4):
        prompt = [token for turn in range(8) for token in (*words([seed, turn], 19), END)]
        finish(engine, request(prompt + [5, 6]))
        assert snapshot_budget.held(engine.scheduler.pool) <= 6
    assert prefilled(engine, request(prompt + [5, 6]))[0] <= 2


def test_a_short_step_can_be_taken_back_to_any_token_and_a_long_one_to_a_checkpoint(model):
    tokens = words(1, 100)
    truth, state = np.concatenate([*model.score(tokens, 10)]), model.transformer.new_state(100)

    def run(state, end):
        start = len(state.tokens)
        logits = model.step([Chunk(state, tokens[start:end], 10, end - start)])
        assert np.array_equal(logits, truth[start:end])

    state.mark(20)
    run(state, 50)
    assert [state.reach(length) for length in (19, 20, 49, 50, 99)] == [0, 20, 20, 50, 50]
    run(state, 50 + REPLAYABLE)
    forks = [state.fork(length) for length in (30, 50, 51, 70)]
    assert [len(fork.tokens) for fork in forks] == [20, 50, 51, 70]
    assert state.rewind(60) == 60 and state.rewind(55) == 55
    for one in (*forks, state):
        run(one, 100)
    assert state.rewind(54) == 20 and state.snapshots() <= forks[0].snapshots()


def test_a_step_that_fails_midway_leaves_the_state_as_it_was(model, monkeypatch):
    def fail(*_):
        raise ModelError("planted")

    tokens, state = words(1, 40), model.transformer.new_state(40)
    model.step([Chunk(state, tokens[:20], 40, 0)])
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="planted"):
        _, *later = (layer for layer in state.layers if isinstance(layer, Snapshots))
        patch.setattr(later[0], "advance", fail)
        model.step([Chunk(state, words(2, 10), 40, 0)])
    assert state.reach(15) == 0  # only the layers after the failure could still go back there
    assert np.array_equal(
        model.step([Chunk(state, tokens[20:], 40)])[0], next(model.score(tokens, 40))[-1]
    )


def test_a_long_conversation_keeps_its_system_prompt_its_last_turns_and_its_end():
    lengths = [3000, *[170] * 100, 2000, 5]
    tokens = [token for length in lengths for token in [7] * (length - 1) + [END]][:-1]
    checkpoints, end = Checkpoints(CheckpointRule({END})), len(tokens)
    for start in range(0, end, 264):
        checkpoints.plan(start, tokens[start : start + 264], end)
    kept = sorted(checkpoints.positions)
    assert len(kept) == MOST_CHECKPOINTS and {3000, 20000, 22000} <= set(kept)
    # Going back some way costs no more again than going back did, and an interval.
    for back in (10, 300, 1000, 3000, 8000):
        assert end - back - max(p for p in kept if p <= end - back) <= back + INTERVAL


def test_a_ram_budget_changes_no_reply(packed, model, monkeypatch):
    count_only_the_model(monkeypatch)
    budget = budget_for(packed, 0, 128)
    tiered = hotcold.load(packed, 1, 128, sparsity=0.3, ram_budget=budget, quiet=True).loaded
    requests = [request(words(seed, 30), seed=seed) for seed in range(6)]
    expected, found = (finish(Engine(one, Batching()), *requests) for one in (model, tiered))
    assert [pieces for pieces, _ in found] == [pieces for pieces, _ in expected]
    assert all(usage.disk_bytes for _, usage in found)
