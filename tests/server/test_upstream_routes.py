"""PowerInfer's own routes."""

import pytest
from servers import events, stepped


@pytest.fixture(scope="module")
def reciter(scripted):
    with stepped(scripted) as server:
        server.stepper.let_go()
        yield server


@pytest.mark.parametrize(
    ("fields", "content", "cause", "predicted"),
    [
        ({}, "uvwxyz", "eos", 7),
        ({"n_predict": 3}, "uvw", "limit", 3),
        ({"n_predict": 3, "stop": ["wxyz"]}, "uvw", "limit", 3),
        ({"n_predict": -1, "seed": -1, "stop": ["no", "xy"]}, "uvw", "word", 5),
        ({"logit_bias": [[2, 100]]}, "", "eos", 1),
    ],
)
def test_completion_says_why_it_stopped(reciter, fields, content, cause, predicted):
    whole = reciter.json("/completion", {"prompt": "at"} | fields)
    text = reciter.request("/completion", {"prompt": "at", "stream": True} | fields).text
    *pieces, last = events(text)
    assert whole["content"] == content == "".join(event["content"] for event in [*pieces, last])
    assert "[DONE]" not in text and not any(piece["stop"] for piece in pieces)
    for end in (whole, last):
        assert [name for name in ("eos", "word", "limit") if end[f"stopped_{name}"]] == [cause]
        assert end["stop"] and end["stopping_word"] == ("xy" if cause == "word" else "")
        assert (end["tokens_evaluated"], end["tokens_predicted"]) == (2, predicted)
        timings = end["timings"]
        assert timings["predicted_n"] == predicted and timings["prompt_n"] + timings["cache_n"] == 2
        assert timings["prompt_per_second"] == pytest.approx(
            1000 * timings["prompt_n"] / timings["prompt_ms"]
        )


def test_an_emoji_of_four_tokens_arrives_whole(reciter):
    pieces = events(reciter.request("/completion", {"prompt": ">", "stream": True}).text)
    assert [piece["content"] for piece in pieces] == ["🙂", ""]


def test_the_defaults_are_upstreams(server, library):
    answer = server.json("/completion", {"prompt": "Hi", "n_predict": 30, "seed": 3})
    filters = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
    assert answer["content"] == library.generate("Hi", 30, 0.8, 3, **filters).text


def test_tokenize_and_back(server, library):
    tokens = server.json("/tokenize", {"content": "The neurons 🙂"})["tokens"]
    assert tokens == library.tokenize("The neurons 🙂")
    assert server.json("/detokenize", {"tokens": tokens}) == {"content": "The neurons 🙂"}
