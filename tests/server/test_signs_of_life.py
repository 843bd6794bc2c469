"""Streams that wait for the model, read by the makers' own clients.

The model is held until the client has heard what a test expects, so speed plays no part.
"""

import json
import threading
from contextlib import closing
from itertools import islice

import anthropic
import openai
import pytest
from commands import user
from servers import events, eventually, stepped

from hotcold.engine.choice import Piece
from hotcold.server import reply
from hotcold.server.anthropic import PINGS_PER_DELTA

QUESTION = [user("What is the longest river that you know of?")]
SHORT = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}
BODIES = {
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
    "/v1/messages": {"messages": QUESTION},
    "/completion": {"prompt": "Hi"},
}
on_every_route = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def shared(library):
    with stepped(library) as server:
        server.stepper.let_go()
        yield server


@pytest.fixture
def held(shared, monkeypatch):
    """Its sequences wait, as in a queue, until `held.release()`."""
    monkeypatch.setattr(reply, "LONGEST_SILENCE", 0.02)
    batcher, shared.waiting = shared.service.batcher, []
    submit = batcher.submit
    monkeypatch.setattr(batcher, "submit", lambda *order: shared.waiting.append(order))

    def release():
        monkeypatch.setattr(batcher, "submit", submit)
        submit(*shared.waiting.pop())

    shared.release = release
    return shared


def begin(server, path, **fields):
    return closing(server.begin(path, BODIES[path] | SHORT | {"stream": True} | fields))


def heard(response, count):
    data = (line for line in response if line.startswith(b"data: "))
    return [json.loads(line.removeprefix(b"data: ")) for line in islice(data, count)]


def is_sign_of_life(event):
    if "choices" in event:
        (choice,) = event["choices"]
        empty = choice.get("delta") == {"content": ""} or choice.get("text") == ""
        return empty and choice["finish_reason"] is None
    if "type" in event:
        return event["type"] in ("ping", "response.in_progress")
    return event == {"content": "", "stop": False}


@on_every_route
def test_a_stream_gets_events_while_a_step_lasts_and_none_after_its_end(library, monkeypatch, path):
    monkeypatch.setattr(reply, "LONGEST_SILENCE", 0.02)
    with stepped(library) as server, begin(server, path) as connection:
        response = connection.getresponse()
        _, *signs = heard(response, 4)
        assert all(map(is_sign_of_life, signs))
        server.stepper.let_go()
        rest = response.read().decode()
    if "completions" in path:
        assert rest.endswith("data: [DONE]\n\n")
    assert not is_sign_of_life(events(rest)[-1])


@pytest.mark.parametrize(
    ("path", "kind"), [("/v1/messages", "message_start"), ("/v1/responses", "response.created")]
)
def test_a_reply_of_blocks_opens_at_once(held, monkeypatch, path, kind):
    monkeypatch.setattr(reply, "LONGEST_SILENCE", 1e6)
    with begin(held, path) as connection:
        response = connection.getresponse()
        assert heard(response, 1)[0]["type"] == kind
        held.release()
        assert kind not in response.read().decode()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/completion"])
def test_a_short_wait_adds_nothing_that_could_be_timed_as_a_token(held, monkeypatch, path):
    monkeypatch.setattr(reply, "LONGEST_SILENCE", 1e6)
    with begin(held, path) as connection:
        response = connection.getresponse()
        (choice,), deliver = eventually(lambda: held.waiting).pop()
        deliver(choice, Piece(error=RuntimeError()))
        assert [set(event) for event in events(response.read().decode())] == [{"error"}]


@on_every_route
def test_tokens_that_are_held_back_do_not_count_as_life(held, path):
    """Those of a call send nothing until it is whole."""
    done = threading.Event()

    def write_a_long_call():
        (choice,), deliver = eventually(lambda: held.waiting).pop()
        while not done.wait(0.001):
            deliver(choice, Piece(tokens=[5]))

    writer = threading.Thread(target=write_a_long_call)
    writer.start()
    try:
        with begin(held, path) as connection:
            assert all(map(is_sign_of_life, heard(connection.getresponse(), 5)[1:]))
    finally:
        done.set()
        writer.join()


def test_a_choice_that_has_finished_gets_no_more_chunks(held):
    with begin(held, "/v1/chat/completions", n=2) as connection:
        response = connection.getresponse()
        (first, _), deliver = eventually(lambda: held.waiting).pop()
        deliver(first, Piece(finish_reason="stop"))
        while not heard(response, 1)[0]["choices"][0]["finish_reason"]:
            pass
        later = [event["choices"][0] for event in heard(response, 3)]
    assert [choice["index"] for choice in later] == [1, 1, 1]
    assert [choice["delta"].get("role") for choice in later] == ["assistant", None, None]


def released_after(count, stream, server):
    for number, event in enumerate(stream, 1):
        if number == count:
            server.release()
        yield event


def test_the_openai_package_adds_up_the_same_chat(held):
    fields = {"n": 2, "logprobs": True, "max_tokens": 4, "seed": 1}
    stream = held.chat(QUESTION, stream=True, stream_options={"include_usage": True}, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in released_after(3, stream, held):
        list(state.handle_chunk(chunk))

    def gist(completion):
        said = [(c.message.role, c.message.content, c.logprobs.content) for c in completion.choices]
        return said, completion.usage.total_tokens

    assert gist(state.current_completion_snapshot) == gist(held.chat(QUESTION, **fields))


def test_an_echo_and_its_scores_come_once(held):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 3, "temperature": 0}
    stream = held.complete("A river", stream=True, **fields)
    parts = [chunk.choices[0] for chunk in released_after(3, stream, held)]
    (whole,) = held.complete("A river", **fields).choices
    assert "".join(part.text for part in parts) == whole.text
    assert [token for part in parts for token in part.logprobs.tokens] == whole.logprobs.tokens


def test_the_openai_package_adds_up_the_same_response(held):
    fields = {"model": "any", "input": "Hi", "max_output_tokens": 4, "temperature": 0}
    with held.openai.responses.stream(**fields) as stream:
        seen = list(released_after(5, stream, held))
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    streamed, whole = seen[-1].response, held.openai.responses.create(**fields)
    assert streamed.output_text == whole.output_text
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_a_message_gets_more_than_pings_which_claude_code_counts_only_for_a_while(held):
    with begin(held, "/v1/messages") as connection:
        response = connection.getresponse()
        *_, ping, delta = heard(response, 1 + PINGS_PER_DELTA)
        assert (ping["type"], delta["type"]) == ("ping", "message_delta")
        assert delta["delta"]["stop_reason"] is None
        (choice,), deliver = held.waiting.pop()
        deliver(choice, Piece("Hm"))
        while heard(response, 1)[0]["type"] != "content_block_start":
            pass
        assert [event["delta"]["text"] for event in heard(response, 3)] == ["Hm", "", ""]


def test_the_anthropic_package_adds_up_the_same_message(shared, request):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    claude = anthropic.Anthropic(base_url=shared.url, api_key="none", http_client=http)
    fields = {"model": "any", "messages": QUESTION, "max_tokens": 4, "extra_body": SHORT}
    whole = claude.messages.create(**fields)
    tokens = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    held = request.getfixturevalue("held")
    with claude.messages.stream(**fields) as stream:
        assert next(stream).message.usage.input_tokens == tokens
        assert next(stream).type == "message_delta"  # the package drops pings
        held.release()
        streamed = stream.get_final_message()
    assert [block.text for block in streamed.content] == [block.text for block in whole.content]
    assert (streamed.stop_reason, streamed.usage.output_tokens) == ("max_tokens", 4)
    last = streamed.usage
    assert last.cache_read_input_tokens > 0
    assert last.input_tokens + last.cache_read_input_tokens == tokens
