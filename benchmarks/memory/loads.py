"""Ways to use much memory, each in a process of its own, whose peak is then read. Linux only.

This file is also that process's script.
"""

import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import hotcold
from hotcold.loading import ram

GIB = 1 << 30
_MARGIN = 256 << 20  # that the default budget leaves of a small machine's free memory
_CLIENTS = 64
_FIELDS = {f"field_{number}": {"type": "string", "maxLength": 9} for number in range(12)}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "record", "schema": _SCHEMA}}


class Budget(NamedTuple):
    gib: float
    given: bool  # or else the machine seems to have just so much free that this is the default


def peak_gib(model: Path, load: str, requests: int, budget: Budget, python: str | None) -> float:
    """`python` may be one that has another release of hotcold."""
    settings = json.dumps([str(model), load, requests, budget])
    command = [python or sys.executable, __file__, settings]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as child, ThreadPoolExecutor(1) as reader:
        try:
            log = ""
            while not (ready := re.search(r"^Done$|^Serving .*:(\d+)$", log, re.MULTILINE)):
                log += (line := child.stderr.readline())
                if not line:
                    raise RuntimeError(f"{load} failed: {log}")
            if load == "server":
                reader.submit(child.stderr.read)
                _call_server(int(ready[1]), requests)
            status = Path(f"/proc/{child.pid}/status").read_text()
        finally:
            child.kill()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / GIB


def _chat(seed: int) -> list[dict[str, str]]:
    """Of 305 tokens. No two chats begin alike, and every turn ends at a checkpoint."""
    choices = random.Random(seed).choices
    texts = ["".join(choices("abcdefgh", k=60)) for _ in range(5)]
    return [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 3, texts, strict=False)
    ]


def streams(llm: hotcold.Model, requests: int) -> None:
    """All are open at once."""
    begun = [llm.chat(_chat(seed), 8, ignore_eos=True, stream=True) for seed in range(requests)]
    for stream in begun:
        next(stream, None)
    assert len(begun[0].finish().token_ids) == 8


def threads(llm: hotcold.Model, requests: int) -> None:
    def chat(seed: int) -> int:
        return len(llm.chat(_chat(seed), 4, ignore_eos=True).token_ids)

    with ThreadPoolExecutor(_CLIENTS) as pool:
        assert set(pool.map(chat, range(requests))) == {4}


def chat_many(llm: hotcold.Model, requests: int) -> None:
    """Very short chats, with a schema."""
    chats = [[{"role": "user", "content": str(number)}] for number in range(requests)]
    replies = llm.chat_many(chats, max_tokens=1, response_format=_FORMAT)
    assert [reply.text for reply in replies] == ["{"] * requests


def _call_server(port: int, requests: int) -> None:
    """Plain chats, and some with a schema, several choices or log-probabilities."""
    extras = [{}, {"response_format": _FORMAT, "n": 2}, {}, {"logprobs": True, "top_logprobs": 20}]

    def call(seed: int) -> int:
        body = {"messages": _chat(seed), "max_tokens": 4, "stream": seed % 3 == 0}
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body | extras[seed % 4]))
            response = connection.getresponse()
            assert b'"error"' not in response.read() or response.status != 200
        if response.status == 429:  # as a client's library does
            time.sleep(0.2)
            return call(seed)
        return response.status

    with ThreadPoolExecutor(_CLIENTS) as clients:
        statuses = Counter(clients.map(call, range(requests)))
    assert statuses == {200: requests}, statuses


def _run(model: str, load: str, requests: int, budget: Budget) -> None:
    if not budget.given:
        ram.free_memory_bytes = lambda: int(budget.gib * GIB) + _MARGIN - ram.own_memory_bytes()
    given = budget.gib if budget.given else None
    if load == "server":
        from hotcold.cli.main import main

        flags = [] if given is None else ["--ram-budget", str(given)]
        sys.exit(main(["serve", model, "--port", "0", "-t", "1", "--device", "cpu", *flags]))
    llm = hotcold.load(model, 1, device="cpu", ram_budget=given)
    {"streams": streams, "threads": threads, "chat_many": chat_many}[load](llm, requests)
    print("Done", file=sys.stderr)
    sys.stdin.read()  # until its peak has been read


if __name__ == "__main__":
    model, load, requests, budget = json.loads(sys.argv[1])
    _run(model, load, requests, Budget(*budget))
