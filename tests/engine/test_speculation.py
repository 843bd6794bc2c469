"""Guessed tokens: what is guessed, when a guess is run, and that no reply ever changes."""

from dataclasses import replace

import pytest
from commands import call
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import stepped

import hotcold
from hotcold.engine.choice import Choice
from hotcold.engine.drafter import Drafter, Guess
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.request import Request
from hotcold.engine.sampler import Sampling, Steering
from hotcold.engine.speculation import Speculator
from hotcold.errors import ModelError
from hotcold.model.state import SequenceState

# Three tokens, so that a random model repeats itself all the time, but never for long.
FEW = Steering(logit_bias=dict.fromkeys([70, 71, 72], 12))
DIGITS = {"type": "array", "items": {"enum": [1, 22]}, "minItems": 12, "maxItems": 12}


@pytest.fixture(autouse=True)
def free_guesses(monkeypatch, request):
    """Whole engines draft whatever they can, so that no test depends on the clock."""
    if "pair" in request.fixturenames:
        monkeypatch.setattr(Speculator, "cost", lambda *_: 1)


@pytest.fixture(scope="module")
def pair(tiny_packed):
    """Without speculation, and with."""
    options = {"threads": 1, "sparsity": 0.3, "device": "cpu"}
    return [hotcold.load(tiny_packed, speculate=mode, **options) for mode in ("off", "auto")]


def run(llm, requests, **batching):
    """Each request's pieces, and the guesses that were run and that were right."""
    engine = Engine(llm.loaded, Batching(**batching))
    pieces = {Choice(request, llm.loaded): [] for request in requests}
    for choice in pieces:
        engine.add(choice)
    while (events := engine.step()) or not engine.idle:
        for choice, piece in events:
            pieces[choice].append(piece)
    drafted, accepted = engine.activity.drafted_tokens, engine.activity.accepted_tokens
    assert drafted == sum(choice.usage.drafted_tokens for choice in pieces)
    assert accepted == sum(choice.usage.accepted_tokens for choice in pieces)
    assert all(choice.usage.decode_steps == len(choice.tokens) - 1 for choice in pieces)
    return list(pieces.values()), drafted, accepted


def assert_same_pieces(pair, requests, **batching):
    plain, none, _ = run(pair[0], requests, **batching)
    speculated, drafted, accepted = run(pair[1], requests, **batching)
    assert speculated == plain
    assert drafted > accepted > none == 0
    return plain


def repetitive(seed=1, **changes):
    sampling = Sampling(temperature=1, seed=seed)
    request = Request([70, 71, 72] * 3, max_tokens=60, sampling=sampling, steering=FEW, logprobs=3)
    return replace(request, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sampling": Sampling()},
        {"sampling": Sampling(0.7, top_k=3, top_p=0.9, min_p=0.05, repeat_penalty=1.1, seed=2)},
        {"steering": replace(FEW, presence_penalty=0.5, frequency_penalty=0.1)},
        {"score_prompt": True},
    ],
    ids=["sampled", "greedy", "filters", "penalties", "echo"],
)
def test_every_piece_and_logprob_is_that_of_plain_decoding(pair, changes):
    assert_same_pieces(pair, [repetitive(**changes)])


def test_a_reply_can_end_anywhere_in_a_draft(pair):
    [whole], _, _ = run(pair[0], [repetitive()])
    text = "".join(piece.text for piece in whole)
    limits = [repetitive(max_tokens=most) for most in range(20, 26)]
    stops = [repetitive(stop=[text[end - 9 : end]]) for end in range(16, 28)]
    replies = assert_same_pieces(pair, limits + stops, parallel=1)
    assert [reply[-1].finish_reason for reply in replies] == ["length"] * 6 + ["stop"] * 12


def test_a_grammar_sees_only_the_tokens_that_are_picked(pair):
    grammar = pair[0].loaded.grammars.compile(DIGITS)
    prompt = pair[0].tokenize("[1,22,1,1,x,22,22,1,22]" * 2)
    requests = [repetitive(seed, prompt=prompt, steering=None, grammar=grammar) for seed in (1, 2)]
    assert_same_pieces(pair, requests)


def test_a_batch_in_a_crowded_pool_gives_the_same(pair):
    requests = [repetitive(seed, max_tokens=280, logprobs=None) for seed in range(3)]
    assert_same_pieces(pair, requests, kv_tokens=800)


def test_a_state_that_goes_back_too_far_is_only_slower(pair, monkeypatch):
    rewind = SequenceState.rewind
    monkeypatch.setattr(SequenceState, "rewind", lambda state, n: rewind(state, n - n % 4))
    assert_same_pieces(pair, [repetitive()])


def test_a_step_that_only_a_guess_breaks_is_run_without(pair, monkeypatch):
    transformer = pair[1].loaded.transformer
    step, failures = transformer.step, []

    def overflows_in_drafts(chunks):
        if chunks[0].outputs > 1:
            failures.append(chunks)
            raise ModelError("overflow")
        return step(chunks)

    monkeypatch.setattr(transformer, "step", overflows_in_drafts)
    assert run(pair[1], [repetitive()]) == run(pair[0], [repetitive()]) and failures


def test_wrong_guesses_stay_out_of_the_prefix_cache(tiny_packed, pair):
    turns = []
    for mode in ("off", "auto"):
        llm = hotcold.load(tiny_packed, 1, context=120, sparsity=0, device="cpu", speculate=mode)
        first = llm.generate([5, 6] * 5, 70, ignore_eos=True)
        second = llm.generate([5, 6] * 5 + first.token_ids, None, ignore_eos=True, logprobs=1)
        turns.append((first.token_ids, second.logprobs, second.usage.cached_tokens))
    assert turns[0] == turns[1] and first.usage.drafted_tokens and len(second.token_ids) == 40


def test_the_server_counts_its_guesses(pair):
    body = {"prompt": [5, 6] * 5, "n_predict": 70, "temperature": 0, "ignore_eos": True}
    body |= {"repeat_penalty": 1, "logit_bias": list(FEW.logit_bias.items())}
    with stepped(pair[1]) as server:
        server.stepper.let_go()
        answer = server.json("/completion", body)
        assert server.metric("drafted_tokens_total") == answer["timings"]["draft_n"]
        assert server.metric("accepted_tokens_total") == answer["timings"]["draft_n_accepted"] > 0
        assert server.metric("tokens_total", "decode") == 69
    with stepped(pair[0]) as server:
        server.stepper.let_go()
        assert answer["content"] == server.json("/completion", body)["content"]


def test_the_commands_take_the_flag(tiny_packed, pair, capsys):
    settings = "-t", 1, "--sparsity", 0.3, "--device", "cpu"
    texts = {
        call(capsys, "run", tiny_packed, "-p", "ab", "-n", 40, "-s", 1, *settings, *flag).out
        for flag in (["--speculate", "off"], ["--speculate", "auto"])
    }
    assert len(texts) == 1 and texts != {""}
    assert "auto or off" in call(capsys, "run", tiny_packed, "-p", "a", "--speculate", "1").error()
    sizes = "-r", 1, "-p", 0, "-n", 80, "--json", "--speculate", "auto"
    quoted = call(capsys, "bench", tiny_packed, *settings, *sizes).json()["speculation"]
    assert quoted["tokens"] == 79 and quoted["drafted_tokens"] >= quoted["accepted_tokens"] > 0


def guessed(prompt, reply, most=4):
    drafter = Drafter(prompt)
    for token in reply:
        drafter.push(token)
    return drafter.guesses(most)


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ([1, 2, 3, 4, 5, 6], [9], []),
        ([1, 2, 3, 4, 5, 6], [1, 2, 3, 4], [5, 6]),
        ([1, 2, 3, 7, 9, 3, 8], [1, 2, 3], [7]),  # the longest match
        ([1, 2, 7, 1, 2, 8, 1], [2], [8]),  # the latest
        ([9], [0xD800, 200_000] * 6, [0xD800, 200_000, 0xD800]),  # in the reply, and in a circle
    ],
)
def test_a_guess_is_what_followed_the_last_tokens_before(prompt, reply, expected):
    assert [guess.token for guess in guessed(prompt, reply, len(expected) or 4)] == expected


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=40))
def test_a_guess_always_follows_a_longest_match(tokens):
    def matched(end):
        lengths = range(min(end, 12) + 1)
        return max(n for n in lengths if tokens[end - n : end] == tokens[len(tokens) - n :])

    longest = max(map(matched, range(len(tokens))))
    for guess in guessed(tokens[:1], tokens[1:], most=1):
        assert guess.token in [tokens[end] for end in range(len(tokens)) if matched(end) == longest]


def test_chances_follow_how_often_guesses_were_right():
    opening = [1, 2, 3, 4]
    kept = guessed([0], [token for end in range(10, 30) for token in (*opening, 5, end)] + opening)
    varied = guessed([0], [token for end in range(10, 30) for token in (*opening, end)] + opening)
    assert kept[0].token == 5 and kept[0].chance > 0.8
    assert not varied


def draft_sizes(chances, seconds, steps, speculator=None):
    """Of one sequence that always has these guesses. `seconds` gives a step's from its drafts."""
    speculator, sizes = speculator or Speculator(), []
    for _ in range(steps):
        [draft] = speculator.choose(["a"], [[Guess(7, chance) for chance in chances]])
        speculator.record(len(draft), seconds(len(draft)))
        sizes.append(len(draft))
    return sizes


def test_drafts_are_as_long_as_the_measured_costs_repay():
    chances = [0.9, 0.8, 0.7, 0.2]
    assert draft_sizes(chances, lambda n: 1 + 0.05 * n, 30)[-1] >= 3
    assert draft_sizes(chances, lambda n: [1, 1.1, 3, 4, 5][n], 30)[-1] == 1
    assert sum(map(bool, draft_sizes(chances, lambda n: 1 + n, 1000))) < 30
    assert not any(draft_sizes([0.3, 0.2], lambda n: 1 + 0.4 * n, 100))


def test_drafts_come_back_after_a_busy_spell():
    speculator = Speculator()
    assert draft_sizes([0.9], lambda n: 1 + 9 * n, 20, speculator)[-1] == 0
    assert sum(draft_sizes([0.9], lambda n: 1 + 0.2 * n, 1500, speculator)[-100:]) > 95


def test_in_a_batch_the_likeliest_guesses_get_the_room():
    speculator = Speculator()
    guesses = [[Guess(1, 0.2)], [Guess(2, 0.99), Guess(3, 0.98), Guess(4, 0.2)], []]
    assert speculator.choose("abc", guesses) == [[], [], []]  # the step to compare others with
    speculator.record(0, 1)
    assert speculator.choose("abc", guesses) == [[], [2, 3], []]
