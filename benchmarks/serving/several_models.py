"""Mixed requests from many clients to more models than the RAM budget holds, and then an idle
unload of all of them.

The requests are those of the soak test, some malformed, never read or dropped midway. It fails on
any 5xx, on a client that gets less than half of its share, and on memory beyond the budget.
"""

import argparse
import http.client
import json
import random
import re
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.serving.served import Server
from benchmarks.serving.soak import OPTIONS, one_request

_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
_TEXT = Path(__file__).parents[2] / "docs" / "method.md"  # any words will do
_IDLE = 20  # seconds


class Several(Server):
    """Each request goes to any of its models."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self._draw = random.Random(0)
        with closing(self.begin("/v1/models")) as connection:
            self.names = [model["id"] for model in json.load(connection.getresponse())["data"]]

    def begin(self, path: str, body: dict | bytes | None = None) -> http.client.HTTPConnection:
        if isinstance(body, dict):
            body = body | {"model": self._draw.choice(self.names)}
        return super().begin(path, body)

    def total(self, metric: str) -> int:
        values = self.metrics().items()
        return int(sum(value for name, value in values if name.startswith(f"{metric}{{")))

    def megabytes(self, figure: str) -> int:
        """Of resident memory, by its name in /proc, mapped weights included."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return round(1024 * int(re.search(rf"{figure}:\s+(\d+)", status)[1]) / 1e6)


def _traffic(server: Several, requests: int, clients: int) -> dict:
    words, start = _TEXT.read_text("utf-8").split(), time.perf_counter()
    stalled: list[socket.socket] = []

    def timed(number: int) -> tuple[str, float, int, int]:
        sent = time.perf_counter()
        outcome = one_request(server, words, number, stalled)
        seconds = time.perf_counter() - sent
        return outcome, seconds, threading.get_ident(), server.total("model_loaded")

    with ThreadPoolExecutor(clients) as pool:
        outcomes, seconds, senders, loaded = zip(*pool.map(timed, range(requests)), strict=True)
    for client in stalled:
        client.close()
    shares = Counter(senders).values()
    return {
        "outcomes": dict(Counter(outcomes)),
        "seconds": round(time.perf_counter() - start),
        "request_seconds": {"median": round(median(seconds), 1), "most": round(max(seconds), 1)},
        "requests_of_a_client": {"least": min(shares), "most": max(shares)},
        "most_loaded_at_once": max(loaded),
        "loads": server.total("model_loads_total"),
    }


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS)
    parser.add_argument("--ram-budget", type=float, default=2.3, help="in GiB")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    flags = "--ram-budget", options.ram_budget, "-c", options.context, "--idle-unload", _IDLE
    with Several(*options.models, *flags, *OPTIONS) as server:
        unused = server.megabytes("VmRSS")
        report = _traffic(server, options.requests, options.clients)
        while server.total("model_loaded"):
            time.sleep(1)
        time.sleep(2)  # for the last to give its memory back
        report["megabytes"] = memory = {
            "budget": round(options.ram_budget * 2**30 / 1e6),
            "peak": server.megabytes("VmHWM"),
            "before_any_load": unused,
            "after_idle_unload": server.megabytes("VmRSS"),
        }
        server.stop()
        server.complaints = [line for line in server.complaints if "oaded " not in line]
    print(json.dumps(report, indent=2))
    if any(re.search(r" 5\d\d|error", outcome) for outcome in report["outcomes"]):
        return "A request failed."
    if report["requests_of_a_client"]["least"] < options.requests / options.clients / 2:
        return "A client was starved."
    return "The server exceeded its budget." if memory["peak"] > memory["budget"] else None
