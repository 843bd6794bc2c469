"""Mixed requests from many clients: some malformed, half sent, never read or dropped midway."""

import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

from benchmarks.serving.mutations import EXAMPLES, shortened
from benchmarks.serving.served import CHAT, HALF_REQUESTS, HEAD, TEXT, Server

OPTIONS = ("--timeout", 5, "--drain", 2)  # for the server
_WITH_TOOLS = [(path, body) for path, body in EXAMPLES if "tools" in body and "count" not in path]
# Its events are large, so the sockets' buffers are soon full.
_TORRENT = {"prompt": [5], "n": 4, "max_tokens": -1, "ignore_eos": True, "logprobs": 20}
_FAILURES = (b'data: {"error"', b"event: error", b"event: response.failed")
_MALFORMED = (
    b'{"prompt": "cut sho',
    b"\xff\xfe",
    {"prompt": [10**9]},
    {"prompt": [5] * 20_000},
    {"prompt": "Hi", "n": 99},
    {"prompt": "Hi", "temperature": "hot"},
    {"prompt": "Hi", "response_format": {"type": "json_object", "schema": {"type": "colour"}}},
)


def _stalled_reader(server: Server) -> socket.socket:
    body = json.dumps(_TORRENT | {"stream": True}).encode()
    return server.connect(HEAD % len(body) + body)


def one_request(server: Server, words: list[str], number: int, stalled: list[socket.socket]) -> str:
    """Sends a request, and names its outcome. A client that stalls joins `stalled`."""
    draw = random.Random(number)
    if number % 50 == 2:
        stalled.append(_stalled_reader(server))
        return "never read"
    if number % 10 == 3:
        stalled.append(server.connect(draw.choice(HALF_REQUESTS)))
        return "half sent"
    start = draw.randrange(len(words) - 20)
    text = " ".join(words[start : start + draw.randint(2, 20)])
    chat = {"messages": [{"role": "user", "content": text}]}
    path, body = draw.choice(
        [
            (CHAT, chat),
            (CHAT, chat | {"response_format": {"type": "json_object"}}),
            (CHAT, chat | {"logprobs": True, "top_logprobs": 3, "stop": ["."]}),
            (TEXT, {"prompt": text, "n": 2, "presence_penalty": 1}),
            (TEXT, {"prompt": text, "echo": True, "logprobs": 1}),
            ("/completion", {"prompt": text}),
        ]
    )
    dropped, malformed = number % 5 == 0, number % 10 == 1
    limit = 500 if dropped else draw.randint(1, 10)
    calling = number % 10 in (4, 7)
    if calling:
        (path, body), limit = draw.choice(_WITH_TOOLS), 60
    body = shortened(body, limit) | {"stream": draw.random() < 0.6, "seed": number}
    if dropped:
        body |= {"ignore_eos": True, "response_format": None, "stop": None}
    if malformed:
        path, body = TEXT, draw.choice(_MALFORMED)
    with closing(server.begin(path, body)) as connection:
        if dropped and (not body["stream"] or draw.random() < 0.3):
            time.sleep(draw.random() / 2)  # queued, in prefill or in decode
            return "dropped"
        response = connection.getresponse()
        if dropped and response.status == 200:
            for _ in range(4):
                response.readline()
            return "dropped"
        answer = response.read()
    kind = "malformed" if malformed else "with tools" if calling else "sound"
    return f"{kind} {'error event' if any(f in answer for f in _FAILURES) else response.status}"


def _wait_until_closed(client: socket.socket) -> None:
    with client, suppress(ConnectionResetError):
        while client.recv(65536):
            pass


def _shut_down(server: Server) -> dict:
    """With one stalled client of each kind."""
    with ExitStack() as stack:
        for client in (*map(server.connect, HALF_REQUESTS), _stalled_reader(server)):
            stack.enter_context(client)
        time.sleep(1)
        start, status = time.perf_counter(), server.stop()
    return {"status": status, "seconds": time.perf_counter() - start, "log": server.complaints}


def soak(server: Server, words: list[str], requests: int = 500, clients: int = 16) -> dict:
    outcomes, resident, start = Counter(), [], time.perf_counter()
    stalled: list[socket.socket] = []
    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(
            lambda number: one_request(server, words, number, stalled), range(requests)
        )
        for done, outcome in enumerate(results):
            outcomes[outcome] += 1
            if (done + 1) % (requests // 10) == 0:
                resident.append(round(server.metrics()["process_resident_memory_bytes"] / 1e6))
    metrics = server.settle()  # which needs the server to have dropped the stalled readers
    for client in stalled:
        _wait_until_closed(client)
    kept = ("responses_total", "sequences", "kv_tokens", "preemptions_total")
    return {
        "outcomes": dict(outcomes),
        "seconds": time.perf_counter() - start,
        "resident_mb_after_each_tenth": resident,
        "metrics": {k: v for k, v in metrics.items() if k.startswith(kept) and "_created" not in k},
        "sigterm": _shut_down(server),
    }
