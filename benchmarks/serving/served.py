"""A `hotcold serve` process on 127.0.0.1, and a light client that times its streams."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.common.processes import HOTCOLD

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PATIENCE = 600  # seconds of silence that count as a hang


@dataclass
class Streamed:
    sent: float
    times: list[float] = field(default_factory=list)  # of the chunks, as the client saw them
    text: str = ""
    usage: dict = field(default_factory=dict)

    @property
    def wait(self) -> float:
        return self.times[0] - self.sent


class Server:
    def __init__(self, model: object, *options: object) -> None:
        command = [*HOTCOLD, "serve", *map(str, (model, "--port", 0, *options))]
        self._child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        for line in self._child.stderr:
            if found := re.match(r"Serving .* at http://127\.0\.0\.1:(\d+)", line):
                self.port = int(found[1])
                return
            sys.stderr.write(line)
        raise SystemExit("hotcold serve failed")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.terminate()
        sys.stderr.write(self._child.communicate()[1])

    def begin(self, path: str, body: dict | bytes | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data)
        return connection

    def stream(self, path: str, **fields: object) -> Streamed:
        """A reply of exactly `max_tokens`."""
        fields |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        result = Streamed(time.perf_counter())
        with closing(self.begin(path, fields)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(response.read().decode())
            for line in response:
                if line.startswith(b"data: {"):
                    now, event = time.perf_counter(), json.loads(line[6:])
                    result.usage = event["usage"]
                    for choice in event["choices"]:
                        result.times.append(now)
                        result.text += (
                            choice["delta"]["content"] if path == CHAT else choice["text"]
                        )
        return result

    def metrics(self) -> dict[str, float]:
        with closing(self.begin("/metrics")) as connection:
            lines = connection.getresponse().read().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("hotcold_"): float(value) for name, value in pairs}

    def settle(self) -> dict[str, float]:
        """Waits until the engine is idle, with every reply prefilled again."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            metrics = self.metrics()
            busy = 'sequences{state="waiting"}', 'kv_tokens{state="active"}', "replay_tokens"
            if not any(metrics[name] for name in busy):
                return metrics
            time.sleep(0.1)
        raise SystemExit("the server never became idle")
