"""The response of a generating route. Its sequences run exactly as long as the client listens."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from hotcold.chat.parser import Parsed
from hotcold.chat.prompt import ChatPrompt
from hotcold.engine.choice import Choice, Piece
from hotcold.errors import Error
from hotcold.server.bodies import BODY_BYTES
from hotcold.server.refusal import describe, error_response
from hotcold.server.request_log import CHOICES, FAILED
from hotcold.server.request_memory import MOST_UNSENT, request_bytes
from hotcold.server.service import Service

Json = dict[str, Any]
_KEEP_ALIVE_EVERY = 15  # seconds
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class Reply(Response, ABC):
    """A subclass gives the bodies of one dialect."""

    path = ""  # of its route, where that decides the shape of its errors
    names_events = False  # whether each event's type also stands in an `event:` line
    keeps_alive = False  # whether a silent stream gets comments, which very simple clients misread

    def __init__(
        self,
        service: Service,
        choices: Sequence[Choice],
        stream: bool,
        chat: ChatPrompt | None = None,
    ) -> None:
        super().__init__()
        self.service, self.choices, self._stream, self._chat = service, choices, stream, chat
        self._paused = False

    @abstractmethod
    def whole(self, pieces: Sequence[Piece]) -> Json:
        """The unstreamed body, from one piece for each choice."""

    @abstractmethod
    def events(self, index: int, piece: Piece, first: bool) -> Iterable[Json]:
        """For one piece of one choice."""

    def closing(self) -> Iterable[Json | str]:
        return ()

    def failure(self, error: Exception) -> Json:
        """The event that ends a stream which cannot go on."""
        return describe(error)[1]

    def follow_up(self, choice: Choice) -> Sequence[int]:
        """The tokens that the next prompt is likely to begin with, once a choice has finished."""
        if self._chat:
            reply = Parsed(choice.text, choice.reasoning, choice.tool_calls)
            return self.service.model.chat.follow_up(self._chat.conversation, reply)
        return choice.prompt + choice.tokens if len(choice.tokens) > 1 else ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.service.check_room(len(self.choices))
        parallel = self.service.settings.parallel
        size = request_bytes(scope[BODY_BYTES], self.choices, self._stream, parallel)
        self.service.memory.take(size)
        try:
            await self._answer(scope, receive, send)
        finally:
            self.service.memory.give_back(size)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, loop = self.service, asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[Choice, Piece]] = asyncio.Queue()
        unfinished = {choice: index for index, choice in enumerate(self.choices)}
        scope[CHOICES] = self.choices

        def arrive(choice: Choice, piece: Piece) -> None:
            queue.put_nowait((choice, piece))
            if piece.error:
                scope[FAILED] = True
            if queue.qsize() >= MOST_UNSENT and not self._paused:
                self._paused = True
                service.batcher.pause(list(unfinished))

        def deliver(choice: Choice, piece: Piece) -> None:
            loop.call_soon_threadsafe(arrive, choice, piece)

        service.batcher.submit(self.choices, deliver)
        pieces = self._pieces(queue, unfinished)
        sending = self._send_events if self._stream else self._send_whole
        tasks = [loop.create_task(sending(pieces, send)), loop.create_task(_departure(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            service.batcher.cancel(self.choices)
            service.metrics.finished.labels("cancelled").inc(len(unfinished))
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()

    async def _pieces(
        self, queue: asyncio.Queue[tuple[Choice, Piece]], unfinished: dict[Choice, int]
    ) -> AsyncGenerator[tuple[int, Piece], None]:
        metrics = self.service.metrics
        while unfinished:
            if self._paused and queue.empty():
                self._paused = False
                self.service.batcher.resume(list(unfinished))
            choice, piece = await queue.get()
            index = unfinished[choice]
            if piece.last:
                del unfinished[choice]
                metrics.finished.labels(piece.finish_reason or "error").inc()
                if choice.first_token:
                    metrics.first_token.observe(choice.first_token - choice.submitted)
            if piece.finish_reason:  # before the client hears of it, and sends its next turn
                await run_in_threadpool(self._look_ahead, choice)
            yield index, piece

    def _look_ahead(self, choice: Choice) -> None:
        with suppress(Error):  # a template may refuse a chat that ends with a reply
            if tokens := self.follow_up(choice):
                self.service.batcher.expect(choice, tokens)

    async def _send_whole(
        self, pieces: AsyncGenerator[tuple[int, Piece], None], send: Send
    ) -> None:
        joined = [Piece() for _ in self.choices]
        async with aclosing(pieces):
            async for index, piece in pieces:
                if piece.error:
                    response = error_response(piece.error, self.path)
                    break
                joined[index].extend(piece)
            else:
                response = await run_in_threadpool(lambda: JSONResponse(self.whole(joined)))
        await send(_start(response.status_code, response.raw_headers))
        await send({"type": "http.response.body", "body": response.body})

    async def _send_events(
        self, pieces: AsyncGenerator[tuple[int, Piece], None], send: Send
    ) -> None:
        await send(_start(200, _STREAM_HEADERS))
        begun: set[int] = set()
        async with aclosing(pieces), self._kept_alive(send):
            async for index, piece in pieces:
                if piece.error:
                    body = self._encoded([self.failure(piece.error)])
                    break
                encode = partial(self._encoded_events, index, piece, first=index not in begun)
                # A whole prompt's scores would hold up every other client.
                body = await run_in_threadpool(encode) if piece.prompt_scores else encode()
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                begun.add(index)
            else:
                body = self._encoded(self.closing())
        await send({"type": "http.response.body", "body": body})

    @asynccontextmanager
    async def _kept_alive(self, send: Send) -> AsyncIterator[None]:
        """An agent's long prompt, or a long call, can be silent for longer than clients wait."""

        async def comment() -> None:
            while self.keeps_alive:
                await asyncio.sleep(_KEEP_ALIVE_EVERY)
                await send({"type": "http.response.body", "body": b": \n\n", "more_body": True})

        commenting = asyncio.create_task(comment())
        try:
            yield
        finally:
            commenting.cancel()

    def _encoded(self, events: Iterable[Json | str]) -> bytes:
        lines = []
        for event in events:
            if self.names_events and isinstance(event, dict):
                lines.append(f"event: {event['type']}\n")
            # In ASCII, because some clients also split lines at U+2028.
            lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
        return "".join(lines).encode()

    def _encoded_events(self, index: int, piece: Piece, first: bool) -> bytes:
        return self._encoded(self.events(index, piece, first))


def timings(choice: Choice) -> Json:
    """In upstream's form. The first token comes from prefill, so the rate leaves it out."""
    fresh, steps = len(choice.prompt) - choice.usage.cached_tokens, max(len(choice.tokens) - 1, 0)
    prefill, decode = choice.first_token - choice.started, choice.last_token - choice.first_token
    return {
        "cache_n": choice.usage.cached_tokens,
        "prompt_n": fresh,
        "prompt_ms": 1000 * prefill,
        "prompt_per_second": fresh / prefill if prefill else 0,
        "predicted_n": len(choice.tokens),
        "predicted_ms": 1000 * decode,
        "predicted_per_second": steps / decode if decode else 0,
        "draft_n": choice.usage.drafted_tokens,
        "draft_n_accepted": choice.usage.accepted_tokens,
        "disk_bytes": choice.usage.disk_bytes,
        "hit_rate": choice.usage.hit_rate,
    }


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _start(status: int, headers: Iterable[tuple[bytes, bytes]]) -> Json:
    return {"type": "http.response.start", "status": status, "headers": list(headers)}
