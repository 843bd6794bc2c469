"""Requests past each limit, clients that stall, and the log."""

import json
import socket
from contextlib import ExitStack, closing, suppress

import pytest
from commands import PATIENCE, user
from platforms import posix_only
from servers import LOG_LINE, ask_to_stop, events, eventually, process, stepped

from hotcold.errors import PromptTooLong
from hotcold.server import bodies, reply
from hotcold.server.request_memory import RequestMemory

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
# Its events are large, so the sockets' buffers are soon full.
TORRENT = {"prompt": [5], "n": 8, "max_tokens": -1, "ignore_eos": True, "logprobs": 20}
DIGITS = "1" * 2_000_000
WORDY_TOOL = {"name": "f", "description": DIGITS}
HALF_HEAD = b"POST /v1/completions HTTP/1.1\r\nHo"
HALF_BODY = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"


@pytest.fixture(scope="module")
def roomy(tiny_packed):
    """With the default limit on bodies."""
    with stepped(tiny_packed) as server:
        server.stepper.let_go()
        yield server


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizers library."""
    from hotcold.text import guard, tokenizer

    lengths, real = [], guard.run_tokenizer

    def counting(backend, text, start):
        lengths.append(len(text))
        return real(backend, text, start)

    for module in (guard, tokenizer):
        monkeypatch.setattr(module, "run_tokenizer", counting)
    return lengths


def connect(server, data):
    client = socket.socket()
    client.settimeout(PATIENCE)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def stalled_reader(server):
    body = json.dumps(TORRENT | {"stream": True, "model": "x"})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return connect(server, (head + body).encode())


def until_closed(client):
    data = b""
    with suppress(ConnectionResetError):
        while part := client.recv(65536):
            data += part
    return data


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, {"messages": [0] * 600_000}, "100,000 JSON values"),
        (CHAT, {"messages": [user("Hi")], "unknown": [[0] * 400] * 400}, "100,000 JSON values"),
        (TEXT, {"prompt": [[]] * 400_000}, "100,000 JSON values"),
        (TEXT, {"prompt": [5] * 600_000}, "600000 tokens"),
        ("/detokenize", {"tokens": [5] * 600_000}, "131072 tokens"),
        ("/tokenize", {"content": "1" * 200_000}, "131072"),
        ("/markdown", {"text": "[" * 100_001}, "100000"),
        (TEXT, {"prompt": [[5] * 2000] * 127, "echo": True, "logprobs": 20}, "14285 tokens"),
        (TEXT, TORRENT | {"max_tokens": 2000}, "14285 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_told_the_limit(roomy, path, body, named):
    status, message = roomy.refusal(path, body)
    assert status == 400 and named in message


def test_logprobs_without_max_tokens_end_at_the_limit(roomy, monkeypatch):
    monkeypatch.setattr("hotcold.server.service.MOST_SCORES", 0)  # leaves one context, of 2048
    answer = roomy.json(TEXT, TORRENT | {"n": 16, "logprobs": 0})
    assert {len(choice["logprobs"]["tokens"]) for choice in answer["choices"]} == {128}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": DIGITS}),
        ("/completion", {"prompt": DIGITS}),
        (CHAT, {"messages": [user(DIGITS)]}),
        (CHAT, {"messages": [user("Hi")], "tools": [{"function": WORDY_TOOL}]}),
        ("/v1/responses", {"input": DIGITS}),
        ("/v1/messages", {"messages": [user("Hi")], "system": DIGITS}),
    ],
    ids=["completions", "upstream", "chat", "tools", "responses", "messages"],
)
def test_a_prompt_of_megabytes_is_refused_by_its_beginning(roomy, tokenized, path, body):
    error = json.loads(roomy.request(path, body).text)["error"]
    assert "prompt is too long" in error["message"]
    assert path == "/v1/messages" or error["code"] == "context_length_exceeded"
    assert 0 < sum(tokenized) <= 20_000


def test_so_it_is_in_the_library(library, tokenized):
    with pytest.raises(PromptTooLong, match="at least"):
        library.generate("1" * 10_000_000)
    assert 0 < sum(tokenized) <= 20_000


def test_a_long_text_that_just_fits_is_not_refused(library):
    from hotcold.text.length import encode_within

    text = "The user asks and 🙂 <|im_end|> the assistant answers. " * 1500
    ids = library.tokenize(text)
    assert encode_within(library.loaded.tokenizer, text, len(ids)) == ids


def test_screenshots_count_against_their_own_limit_and_not_against_memory(roomy, monkeypatch):
    monkeypatch.setattr(roomy.service, "memory", RequestMemory(2 << 20))
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 1_000_000}
    assert roomy.json("/v1/responses", {"input": [user([image])] * 12, "max_output_tokens": 1})
    status, message = roomy.refusal(CHAT, b"", {"Content-Length": str(259 << 20)})
    assert status == 413 and "--max-media" in message
    status, message = roomy.refusal(CHAT, {"messages": [user("1" * 2_100_000)]})
    assert status == 413 and "--max-body" in message


def test_large_bodies_share_a_budget_and_small_ones_pass(tiny_packed, monkeypatch):
    monkeypatch.setattr(bodies, "_LARGEST_HELD", 1)
    large = {"content": "a" * 30_000}
    with stepped(tiny_packed, max_body=100_000) as server:
        with closing(server.begin(TEXT, b" " * 99_999, {"Content-Length": "100000"})):
            eventually(lambda: server.request("/tokenize", large).status == 429)
            assert server.json("/tokenize", {"content": "a"})
        eventually(lambda: server.request("/tokenize", large).status == 200)


def test_a_reader_that_falls_behind_pauses_its_reply_and_loses_nothing(roomy, monkeypatch):
    monkeypatch.setattr(reply, "MOST_UNSENT", 8)
    body = {"prompt": [5], "max_tokens": 400, "ignore_eos": True, "seed": 1}
    with closing(roomy.begin("/health")) as connection:
        connection.getresponse().read()
        (served,) = [c for c in roomy.connections if c.client == connection.sock.getsockname()]
        served.loop.call_soon_threadsafe(served.pause_writing)  # as a full socket does
        before = roomy.metric("tokens_total", "decode")
        connection.request("POST", TEXT, json.dumps(body | {"stream": True}))
        eventually(lambda: roomy.metric("tokens_total", "decode") > before)
        truth = roomy.json(TEXT, body)["choices"][0]["text"]
        assert roomy.service.batcher.load == 1  # it began first, and is still there
        served.loop.call_soon_threadsafe(served.resume_writing)
        stream = events(connection.getresponse().read().decode())
    assert "".join(event["choices"][0]["text"] for event in stream) == truth


@posix_only
def test_stalled_clients_are_dropped_and_keep_nobody_out(tiny_packed):
    import resource

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with process(tiny_packed, "--timeout", 1, preexec_fn=few_files) as server, ExitStack() as stack:
        for _ in range(15):
            for _ in range(10):
                stack.enter_context(connect(server, HALF_HEAD))
            assert server.request("/health").status == 200
        halves = [stack.enter_context(connect(server, d)) for d in (b"", HALF_HEAD, HALF_BODY)]
        stack.enter_context(stalled_reader(server))
        answers = [until_closed(client)[:12] for client in halves]
        assert answers == [b"", b"", b"HTTP/1.1 408"]
        eventually(lambda: server.metric("sequences_finished_total", "cancelled") == 8)
        server.child.terminate()
        assert all(map(LOG_LINE.fullmatch, server.child.communicate()[1].splitlines()))


def test_the_log_has_a_line_a_request_and_shutdown_waits_for_no_stalled_client(tiny_packed):
    with process(tiny_packed, "--drain", 0) as server, ExitStack() as stack:
        server.chat("private", max_tokens=3, extra_body={"ignore_eos": True})
        server.request(TEXT, {"prompt": "private", "logit_bias": {"private": "private"}})
        server.request("/absent%0A%1B?private")
        for data in (HALF_HEAD, HALF_BODY):
            stack.enter_context(connect(server, data))
        stack.enter_context(stalled_reader(server))
        eventually(lambda: server.metric("sequences", "running"))
        assert ask_to_stop(server) == server.child.wait(PATIENCE)
        log = server.child.stderr.read()
    lines = [line for line in log.splitlines() if "Finishing" not in line]
    assert len(lines) == 5 and all(map(LOG_LINE.fullmatch, lines)) and "private" not in log
    assert f"POST {CHAT} 200" in lines[0] and lines[0].endswith("cached=0 generated=3")
    assert lines[1].endswith("invalid_request_error field=logit_bias")
    assert "GET /absent?? 404" in lines[2]


def test_a_log_that_nobody_reads_stops_nothing(tiny_packed):
    with process(tiny_packed, "--drain", 0) as server:
        for _ in range(600):  # more than a pipe holds
            assert server.request("/" + "a" * 80).status == 404
        with connect(server, b"not HTTP\r\n\r\n") as client:
            assert until_closed(client).startswith(b"HTTP/1.1 400")
        with stalled_reader(server):
            eventually(lambda: server.metric("sequences", "running"))
            assert ask_to_stop(server) == server.child.wait(PATIENCE)
