"""Mixed requests from many clients: some malformed, a fifth dropped midway."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.serving.served import CHAT, TEXT, Server

_MALFORMED = (
    b'{"prompt": "cut sho',
    b"\xff\xfe",
    {"prompt": [10**9]},
    {"prompt": [5] * 20_000},
    {"prompt": "Hi", "n": 99},
    {"prompt": "Hi", "temperature": "hot"},
    {"prompt": "Hi", "response_format": {"type": "json_object", "schema": {"type": "colour"}}},
)


def _one(server: Server, words: list[str], number: int) -> str:
    """Sends a request, and names its outcome."""
    draw = random.Random(number)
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
    body |= {"max_tokens": limit, "n_predict": limit, "stream": draw.random() < 0.6, "seed": number}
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
        failed = b'data: {"error"' in response.read()
    return f"{'malformed' if malformed else 'sound'} {'error event' if failed else response.status}"


def soak(server: Server, words: list[str], requests: int = 500, clients: int = 16) -> dict:
    outcomes, resident, start = Counter(), [], time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        for done, outcome in enumerate(pool.map(lambda n: _one(server, words, n), range(requests))):
            outcomes[outcome] += 1
            if (done + 1) % (requests // 10) == 0:
                resident.append(round(server.metrics()["process_resident_memory_bytes"] / 1e6))
    metrics = server.settle()
    kept = ("responses_total", "sequences", "kv_tokens", "preemptions_total")
    return {
        "outcomes": dict(outcomes),
        "seconds": time.perf_counter() - start,
        "resident_mb_after_each_tenth": resident,
        "metrics": {k: v for k, v in metrics.items() if k.startswith(kept) and "_created" not in k},
    }
