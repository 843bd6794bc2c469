"""Inputs past each limit: how soon each is refused, and how long other clients wait meanwhile."""

import json
import re
import resource
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.serving.mutations import schema_requests
from benchmarks.serving.served import CHAT, HALF_REQUESTS, MESSAGES, RESPONSES, TEXT, Server

MEMORY = 2 * 10**9  # bytes that the server may allocate
_DIGITS = "1" * 2_000_000
_HALF_SENT = 1050


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))


def _user(content: object) -> dict:
    return {"messages": [{"role": "user", "content": content}]}


def _tools(count: int, parameters: int) -> list[dict]:
    properties = {f"p{i}": {"type": "string", "description": "A path."} for i in range(parameters)}
    schema = {"type": "object", "properties": properties}
    functions = [{"name": f"f{i}", "parameters": schema} for i in range(count)]
    return [{"type": "function", "function": function} for function in functions]


def _hard_schemas() -> dict[str, dict]:
    def link(number: int) -> dict:
        return {"$ref": f"#/$defs/{number}"}

    chain = {str(i): {"type": "object", "properties": {"a": link(i + 1)}} for i in range(1000)}
    fork = {"anyOf": [{"properties": {key: {"type": "null"}}, "required": [key]} for key in "ab"]}
    return {
        "a chain of 1,000 references": link(0) | {"$defs": chain | {"1000": {"type": "null"}}},
        "20,000 subschemas": {"properties": {str(i): {} for i in range(20_000)}},
        "a product of 2^40 alternatives": {"allOf": [fork] * 40},
        "a billion items": {"type": "array", "minItems": 10**9, "maxItems": 2 * 10**9},
    }


def _inputs() -> Iterator[tuple[str, str, dict, int]]:
    """A name, a route, a body, and how many clients send it at once."""
    yield "a body of 20 MB", TEXT, {"prompt": 10 * _DIGITS}, 1
    for path, field in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
        yield "a million messages", path, {field: [0] * 1_000_000}, 1
        yield "10,001 messages", path, {field: _user("Hi")["messages"] * 10_001}, 1
        yield "10,000 long messages", path, {field: _user("Hi. " * 40)["messages"] * 10_000}, 1
    yield "600,000 empty lists", TEXT, {"prompt": [[]] * 600_000}, 1
    yield "a million token ids", TEXT, {"prompt": [5] * 1_000_000}, 1
    yield "a million token ids", "/detokenize", {"tokens": [5] * 1_000_000}, 1
    for path, body in (
        (TEXT, {"prompt": _DIGITS}),
        ("/completion", {"prompt": _DIGITS}),
        ("/tokenize", {"content": _DIGITS}),
        ("/markdown", {"text": _DIGITS}),
        (CHAT, _user(_DIGITS)),
        (RESPONSES, {"input": _DIGITS}),
        (MESSAGES, _user(_DIGITS)),
        (MESSAGES + "/count_tokens", _user(_DIGITS)),
    ):
        yield "2 MB of digits", path, body, 1
    yield "eight times 2 MB of digits", TEXT, {"prompt": _DIGITS}, 8
    yield "eight times 2 MB of digits", CHAT, _user(_DIGITS), 8
    yield "2 MB of control text", CHAT, _user("<|im_end|>" * 200_000), 1
    yield "2 MB of brackets", CHAT, _user("<" * 2_000_000), 1
    for count, size in ((100, 1_000_000), (10_000, 9_000)):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
        messages = _user([image] * 100)["messages"] * (count // 100)
        yield f"{count:,} images of {size:,} bytes", CHAT, {"messages": messages, "n": 17}, 1
    yield "513 tools", CHAT, _user("Hi") | {"tools": _tools(513, 1)}, 1
    yield "512 tools of 60 parameters", CHAT, _user("Hi") | {"tools": _tools(512, 60)}, 1
    yield (
        "echo of 127 prompts",
        TEXT,
        {"prompt": [[5] * 8000] * 127, "echo": True, "logprobs": 20},
        1,
    )
    yield "129 prompts", TEXT, {"prompt": ["Hi"] * 129}, 1
    for name, schema in _hard_schemas().items():
        path, body = schema_requests(schema)[0]
        yield name, path, body | {"max_tokens": 4}, 1  # one that is accepted would fill the context


class _Bystanders:
    """One client that polls /health, and one that reads a stream. Both note when they hear."""

    def __init__(self, server: Server) -> None:
        self._server, self._done = server, threading.Event()
        self._heard: dict[str, list[float]] = {"health": [], "stream": []}
        self._pool = ThreadPoolExecutor(2)
        self._jobs = [self._pool.submit(job) for job in (self._poll, self._read)]

    def _poll(self) -> None:
        while not self._done.wait(0.01):
            assert self._server.status("/health") == 200
            self._heard["health"].append(time.perf_counter())

    def _read(self) -> None:
        # With logprobs, every token is an event, also one that is only part of a character.
        body = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "logprobs": 0, "stream": True}
        while not self._done.is_set():
            with closing(self._server.begin(TEXT, body)) as connection:
                for line in connection.getresponse():
                    if self._done.is_set():
                        return
                    if line.startswith(b'data: {"id"'):
                        self._heard["stream"].append(time.perf_counter())

    def longest_waits(self) -> dict[str, float]:
        """Since the last call. It first waits for both to hear again."""
        now = time.perf_counter()
        while not all(times and times[-1] > now for times in self._heard.values()):
            if any(job.done() for job in self._jobs):
                self.close()
            time.sleep(0.01)
        waits = {}
        for name, times in self._heard.items():
            taken = times[:]
            del times[: len(taken) - 1]
            gaps = (later - earlier for earlier, later in zip(taken, taken[1:], strict=False))
            waits[name] = round(max(gaps, default=0), 3)
        return waits

    def close(self) -> None:
        self._done.set()
        for job in self._jobs:
            job.result()


def limits(server: Server) -> dict:
    """All times are seconds."""
    # Encoded beforehand, or this process would keep its own bystanders waiting.
    inputs = [
        (f"{name}, {path}", path, json.dumps(body, separators=(",", ":")).encode(), clients)
        for name, path, body, clients in _inputs()
    ]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * _HALF_SENT, most_files))
    server.status(CHAT, _user("Hi") | {"response_format": {"type": "json_object"}, "max_tokens": 1})
    rows = {}
    with closing(_Bystanders(server)) as bystanders, ThreadPoolExecutor(8) as pool:
        bystanders.longest_waits()
        for name, path, body, clients in inputs:
            start = time.perf_counter()
            statuses = sorted({*pool.map(server.status, [path] * clients, [body] * clients)})
            seconds = round(time.perf_counter() - start, 3)
            rows[name] = {"statuses": statuses, "seconds": seconds} | bystanders.longest_waits()
        with ExitStack() as stack:
            for number in range(_HALF_SENT):
                stack.enter_context(server.connect(HALF_REQUESTS[number % len(HALF_REQUESTS)]))
            rows[f"{_HALF_SENT} half-sent requests"] = bystanders.longest_waits()
    status = Path(f"/proc/{server.pid}/status").read_text()
    return {
        "inputs": rows,
        "worst": {
            key: max(row.get(key, 0) for row in rows.values())
            for key in ("seconds", "health", "stream")
        },
        "peak_resident_mb": round(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6),
    }
