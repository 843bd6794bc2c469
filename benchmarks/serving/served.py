"""A `hotcold serve` process on 127.0.0.1, and a light client that times its streams."""

import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.common.processes import HOTCOLD

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PATIENCE = 600  # seconds of silence that count as a hang
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
HALF_REQUESTS = (b"", HEAD[:35], HEAD % 9 + b"{")
_REQUEST_LINE = re.compile(r"\S+ \S+ (GET|POST) /")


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
    def __init__(self, model: object, *options: object, **popen: object) -> None:
        command = [*HOTCOLD, "serve", *map(str, (model, "--port", 0, *options))]
        self._child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen)
        self.pid = self._child.pid
        self.complaints: list[str] = []  # all that it logs, apart from its requests
        self._reader = threading.Thread(target=self._read_log)
        for line in self._child.stderr:
            if found := re.match(r"Serving .* at http://127\.0\.0\.1:(\d+)", line):
                self.port = int(found[1])
                self._reader.start()
                return
            sys.stderr.write(line)
        raise SystemExit("hotcold serve failed")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        sys.stderr.writelines(self.complaints)

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self._child.terminate()
        self._reader.join()
        return self._child.wait()

    def _read_log(self) -> None:
        with self._child.stderr as log:
            self.complaints += [line for line in log if not _REQUEST_LINE.match(line)]

    def connect(self, data: bytes) -> socket.socket:
        """A client that has sent `data`, and takes little of an answer unless it is read."""
        client = socket.socket()
        client.settimeout(PATIENCE)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", self.port))
        client.sendall(data)
        return client

    def begin(self, path: str, body: dict | bytes | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data)
        return connection

    def status(self, path: str, body: dict | bytes | None = None) -> int:
        with closing(self.begin(path, body)) as connection:
            response = connection.getresponse()
            response.read()
        return response.status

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
                        text = choice["delta"]["content"] if path == CHAT else choice["text"]
                        if text or choice["finish_reason"]:  # and not only a sign of life
                            result.times.append(now)
                        result.text += text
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
