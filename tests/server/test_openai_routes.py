"""The `openai` package against a real server process, with the library as the oracle."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from commands import user
from servers import process

import hotcold
from hotcold.chat.parts import IMAGE_NOTE
from hotcold.offline.quality.score import log_softmax

EOS = 2
ENDLESS = {"ignore_eos": True}
SEEDED = {"seed": 5, "max_tokens": 40, "extra_body": ENDLESS}
STORY = "The engine reads only the rows that the next token needs. " * 4


def reply(completion):
    return completion.choices[0].message.content


def test_the_one_model_is_listed_without_its_path(server):
    (model,) = server.openai.models.list()
    assert model.id == "llama" == server.openai.models.retrieve("llama").id
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("other")


def test_a_request_cannot_load_another_model(server, scripted):
    answer = server.openai.completions.create(model=str(scripted), prompt="t", **SEEDED)
    assert answer.model == "llama"
    assert answer.choices[0].text == server.complete("t", **SEEDED).choices[0].text


@pytest.mark.parametrize("seed", [0, 1])
def test_text_is_the_librarys_whether_streamed_or_not(server, library, seed):
    fields = {"seed": seed, "temperature": 0.9, "top_p": 0.9, "max_tokens": 60}
    extra = ENDLESS | {"top_k": 50, "min_p": 0.01, "repeat_penalty": 1.2}
    expected = library.chat([user("Hello")], **fields, **extra).text
    assert reply(server.chat("Hello", **fields, extra_body=extra)) == expected
    chunks = list(server.chat("Hello", stream=True, **fields, extra_body=extra))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]

    expected = library.generate("Hello", **fields, **extra).text
    assert server.complete("Hello", **fields, extra_body=extra).choices[0].text == expected
    chunks = server.complete("Hello", stream=True, echo=True, **fields, extra_body=extra)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello" + expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_with_both_numbers(server, stream):
    with pytest.raises(openai.BadRequestError, match="2100 tokens.* 2048") as caught:
        server.complete([5] * 2100, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=r"\d{4} tokens.* 2048"):
        server.chat("?" * 2100, stream=stream)


def test_a_reply_ends_where_the_context_does(server):
    answer = server.complete([5] * 2040, max_tokens=10**30, extra_body=ENDLESS)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (2048, "length")


def test_text_parts_and_the_developer_role_are_accepted_and_an_image_is_a_note(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    modern = [{"role": "developer", "content": "Be brief."}, user(parts)]
    plain = [{"role": "system", "content": "Be brief."}, user("one\ntwo")]
    assert reply(server.chat(modern, **SEEDED)) == reply(server.chat(plain, **SEEDED))
    image = user([*parts, {"type": "image_url", "image_url": {"url": "data:,"}}])
    noted = user(f"one\ntwo\n{IMAGE_NOTE}")
    assert reply(server.chat([image], **SEEDED)) == reply(server.chat([noted], **SEEDED))


def test_null_is_absent_zero_is_not_and_unknown_fields_pass(server, library):
    names = "n stop top_p stream stream_options logprobs logit_bias response_format tools suffix"
    extra = ENDLESS | dict.fromkeys(names.split()) | {"keep_alive": "5m", "user": "me"}
    fields = {"seed": 0, "temperature": None, "max_tokens": None, "extra_body": extra}
    expected = library.generate("Hi", 16, temperature=1, seed=0, ignore_eos=True).text
    assert server.complete("Hi", **fields).choices[0].text == expected
    assert reply(server.chat("Hi", **fields | {"max_tokens": 5}))
    greedy = server.complete("Hi", temperature=0).choices[0].text
    assert greedy == library.generate("Hi", 16).text
    nothing = server.chat("Hi", max_tokens=0)
    assert (reply(nothing), nothing.usage.completion_tokens) == ("", 0)


def test_five_stop_strings_and_no_part_of_the_one_that_matches(server):
    whole = server.complete("Hi", **SEEDED).choices[0].text
    stop = whole[20:24]
    stops = ["first", "second", "third", "fourth", stop]
    chunks = [
        c.choices[0] for c in server.complete("Hi", stop=stops, stream=True, logprobs=0, **SEEDED)
    ]
    assert "".join(chunk.text for chunk in chunks) == whole[: whole.index(stop)]
    assert chunks[-1].finish_reason == "stop"
    assert max(at for c in chunks for at in c.logprobs.text_offset) < whole.index(stop)


def test_max_completion_tokens_and_a_last_chunk_of_usage(server, library):
    *chunks, last = server.chat(
        "Hi",
        max_completion_tokens=7,
        max_tokens=30,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=ENDLESS,
    )
    prompt = library.chat([user("Hi")], 1).usage.prompt_tokens
    assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (prompt, 7)
    assert last.usage.total_tokens == prompt + 7


@pytest.mark.parametrize("bias", [{}, {EOS: 100}])
@pytest.mark.parametrize("prompt", [[5, 6, 7], [[5, 6, 7], [8, 9, 10]]])
def test_echo_scores_three_prompt_tokens_and_one_more_even_an_end_token(server, prompt, bias):
    answer = server.complete(prompt, echo=True, logprobs=1, max_tokens=1, logit_bias=bias)
    assert [choice.index for choice in answer.choices] == list(range(np.ndim(prompt)))
    for choice in answer.choices:
        first, *rest = choice.logprobs.token_logprobs
        assert first is None and len(rest) == 3 and max(rest) < 0
        assert len(choice.logprobs.tokens) == len(choice.logprobs.top_logprobs) == 4
        assert not bias or (choice.finish_reason, choice.logprobs.tokens[3]) == (
            "stop",
            "<|im_end|>",
        )


def test_the_scores_of_a_long_cached_prompt_are_the_models(server, library):
    ids = np.random.default_rng(0).integers(3, 290, 600).tolist()
    server.complete(ids, max_tokens=1)
    scores = server.complete(ids, echo=True, logprobs=3, max_tokens=0).choices[0].logprobs
    truth = log_softmax(library.logits(ids, len(ids)))[:-1]
    np.testing.assert_allclose(scores.token_logprobs[1:], truth[range(599), ids[1:]], atol=1e-5)
    best = [sorted(top.values(), reverse=True)[:3] for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, -np.sort(-truth)[:, :3], atol=1e-5)


def test_text_offsets_point_into_the_echoed_text(server):
    (choice,) = server.complete("The user asks", echo=True, logprobs=0, max_tokens=1).choices
    *offsets, last = choice.logprobs.text_offset
    assert [
        choice.text[at : at + len(t)]
        for at, t in zip(offsets, choice.logprobs.tokens[:-1], strict=True)
    ] == choice.logprobs.tokens[:-1]
    assert last == len("The user asks")


def test_chat_logprobs_spell_the_reply(server):
    (choice,) = server.chat("Hi", logprobs=True, top_logprobs=2, temperature=0, **SEEDED).choices
    entries = choice.logprobs.content
    assert (
        b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == choice.message.content
    )
    assert all(len(e.top_logprobs) == 2 and e.logprob <= e.top_logprobs[0].logprob for e in entries)
    ended = server.chat("Hi", logprobs=True, logit_bias={EOS: 100}).choices[0]
    assert (ended.logprobs.content, ended.finish_reason) == ([], "stop")


def test_a_seed_of_minus_one_is_random(server):
    fields = SEEDED | {"seed": -1}
    assert reply(server.chat("Hi", **fields)) != reply(server.chat("Hi", **fields))
    first, second = (server.complete("Hi", **fields).choices[0].text for _ in range(2))
    assert first != second


def test_n_choices_take_consecutive_seeds(server):
    answer = server.chat(STORY, n=3, **SEEDED)
    alone = [server.chat(STORY, **SEEDED | {"seed": seed}) for seed in (5, 6, 7)]
    assert [choice.message.content for choice in answer.choices] == list(map(reply, alone))
    assert len(set(map(reply, alone))) == 3
    assert answer.usage.total_tokens == alone[0].usage.prompt_tokens + 3 * 40


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.7), (-1, 0.5)])
def test_penalties_and_biases_follow_openais_formula(server, library, presence, frequency):
    ids, bias = [5, 6, 7], {40: 3.5, 41: 3, EOS: -100}
    for _ in range(25):
        counts = np.bincount(ids[3:], minlength=300)
        logits = library.logits(ids, 3)[-1] - presence * (counts > 0) - frequency * counts
        logits[list(bias)] += list(bias.values())
        ids.append(int(logits.argmax()))
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    answer = server.complete(ids[:3], temperature=0, max_tokens=25, logit_bias=bias, **penalties)
    assert answer.choices[0].text == library.loaded.tokenizer.decode(ids[3:])


def test_even_a_random_model_follows_a_schema(server):
    properties = {
        "kind": {"enum": ["hot", "cold"]},
        "rows": {
            "type": "array",
            "items": {"type": "integer", "minimum": 1, "maximum": 9},
            "maxItems": 3,
        },
    }
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    named = {"name": "neuron", "schema": schema | {"additionalProperties": False}}
    wanted = {"type": "json_schema", "json_schema": named}
    for choice in server.chat("Hi", response_format=wanted, n=4, seed=1).choices:
        found = json.loads(choice.message.content)
        assert choice.finish_reason == "stop" and list(found) == ["kind", "rows"]
        assert found["kind"] in ("hot", "cold") and set(found["rows"]) <= set(range(1, 10))


def test_json_mode_gives_an_object(server, library):
    bias = {library.tokenize(character)[0]: 6 for character in '"}'}
    answer = server.chat(
        "Hi", response_format={"type": "json_object"}, logit_bias=bias, n=4, seed=1
    )
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in answer.choices)


def test_seeded_text_is_the_same_before_after_and_beside_others(server, library):
    def turn(messages, seed):
        return reply(server.chat(messages, **SEEDED | {"seed": seed, "max_tokens": 50}))

    def expected(messages, seed):
        return library.chat(messages, 50, temperature=1, seed=seed, ignore_eos=True).text

    cases = [([user(STORY * (seed % 4) + "Go")], seed) for seed in range(10)]
    truth = [expected(*case) for case in cases]
    assert turn(*cases[0]) == truth[0]
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(lambda case: turn(*case), cases)) == truth
    assert turn(*cases[0]) == truth[0]


def test_a_prompt_that_holds_a_reply_does_not_meet_the_keys_of_sparse_decoding(server, library):
    first = library.generate([9, 8, 7], 40, ignore_eos=True)
    server.complete([9, 8, 7], temperature=0, max_tokens=40, extra_body=ENDLESS)
    server.settle()
    ids = [9, 8, 7, *first.token_ids, 11]
    answer = server.complete(ids, temperature=0, max_tokens=1, logprobs=0)
    assert answer.usage.prompt_tokens_details.cached_tokens == 43
    dense, sparse = (log_softmax(library.logits(ids, n))[-1].max() for n in (len(ids), 3))
    assert abs(dense - sparse) > 1e-3
    assert answer.choices[0].logprobs.token_logprobs == [pytest.approx(dense, abs=1e-5)]


def through_the_next_role(llm, messages):
    """The number of tokens that are prefilled ahead of the user's next message."""
    whole = llm.loaded.chat.encode(messages, add_generation_prompt=False)
    return len(whole) + len(llm.tokenize("<|im_start|>user"))


def test_a_conversation_survives_a_title_request_with_its_reply_prefilled(server, library):
    messages = [user("Remember: " + STORY)]
    messages.append({"role": "assistant", "content": reply(server.chat(messages, **SEEDED))})
    server.settle()
    server.chat(f"Give this chat a title: {messages}", max_tokens=5)
    second = server.chat([*messages, user("And then?")], **SEEDED)
    known = through_the_next_role(library, messages)
    assert second.usage.prompt_tokens_details.cached_tokens == known
    truth = library.chat([*messages, user("And then?")], 40, 1, seed=5, ignore_eos=True)
    assert reply(second) == truth.text


def test_an_8_bit_cache_serves_the_librarys_conversation(tiny_packed, library):
    narrow = hotcold.load(tiny_packed, threads=1, sparsity=0.3, device="cpu", kv_cache="q8")
    messages, known = [user(STORY)], 0
    with process(tiny_packed, "--sparsity", 0.3, "--kv-cache", "q8") as server:
        for _ in range(2):
            answer = server.chat(messages, logprobs=True, top_logprobs=1, **SEEDED)
            assert answer.usage.prompt_tokens_details.cached_tokens == known
            assert reply(answer) == narrow.chat(messages, 40, 1, seed=5, ignore_eos=True).text
            ids = narrow.loaded.chat.encode(messages)
            q8, f16 = (log_softmax(m.logits(ids, len(ids)))[-1].max() for m in (narrow, library))
            served = answer.choices[0].logprobs.content[0].top_logprobs[0].logprob
            assert abs(served - q8) < abs(served - f16) / 10
            messages.append({"role": "assistant", "content": reply(answer)})
            known = through_the_next_role(narrow, messages)
            messages.append(user("And then?"))
            server.settle()
