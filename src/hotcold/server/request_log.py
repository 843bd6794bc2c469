"""One line for each request. It holds no text of a prompt, a reply or an error's message."""

import json
import logging
import queue
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from prometheus_client import Counter
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotcold.engine.choice import Choice
from hotcold.system.console import write_error

CHOICES = "hotcold.choices"  # the key under which a reply leaves its sequences in the ASGI scope
FAILED = "hotcold.failed"  # and the one that it sets if an error ends it, as a stream's 200 hides
_BACKLOG = 1000  # lines
_log = logging.getLogger("hotcold.requests")


class LogRequests:
    """Middleware. It also counts `responses` by their status.

    The `routine` paths, which are polled, are logged only when they fail.
    """

    def __init__(self, app: ASGIApp, responses: Counter, routine: frozenset[str]) -> None:
        self._app, self._responses, self._routine = app, responses, routine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, note = time.monotonic(), 0, "unfinished"

        async def watching(message: Message) -> None:
            nonlocal status, note
            if message["type"] == "http.response.start":
                status = message["status"]
                self._responses.labels(status).inc()
            elif not message.get("more_body"):
                note = _cause(message.get("body", b"")) if status >= 400 else ""
            await send(message)

        try:
            await self._app(scope, receive, watching)
        except Exception:
            status = status or 500
            raise
        finally:
            # A connection that is kept alive keeps its last scope, and these hold a tokenizer.
            choices = scope.pop(CHOICES, ())
            if status != 200 or scope["path"] not in self._routine:
                words = [
                    scope["method"][:10],
                    re.sub(r"[^!-~]", "?", scope["path"][:80]),
                    str(status or "-"),
                    f"{time.monotonic() - started:.2f}s",
                    _tokens(choices),
                    note or ("failed" if scope.get(FAILED) else ""),
                ]
                _log.info(" ".join(filter(None, words)))


def _tokens(choices: Sequence[Choice]) -> str:
    if not choices:
        return ""
    prompt = sum(len(choice.prompt) for choice in choices)
    cached = sum(choice.usage.cached_tokens for choice in choices)
    return f"prompt={prompt} cached={cached} generated={sum(len(c.tokens) for c in choices)}"


def _cause(body: bytes) -> str:
    """An error's code and top-level field. Its message, and deeper names, may quote the request."""
    try:
        error = json.loads(body)["error"]
    except ValueError:  # a refused CORS preflight is plain text
        return ""
    field = (error.get("param") or "").partition(".")[0]
    code: str = error.get("code") or error["type"]
    return f"{code} field={field}" if field else code


class StandardErrorLog(logging.Handler):
    """Writes on a thread of its own, and drops lines rather than wait.

    A pipe that nobody reads, or a paused terminal, would otherwise stop the whole server.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._lines: queue.Queue[str | None] = queue.Queue(_BACKLOG)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(1)
        super().close()

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                write_error(f"{line}\n")
