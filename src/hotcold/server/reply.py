"""The response of a generating route. Its sequences run exactly as long as the client listens."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress

from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.values import Json
from hotcold.engine.choice import Choice, Piece
from hotcold.errors import Error
from hotcold.server.arrivals import Arrivals
from hotcold.server.bodies import BODY_BYTES
from hotcold.server.refusal import describe, error_response
from hotcold.server.request_log import CHOICES, FAILED
from hotcold.server.request_memory import MOST_UNSENT, request_bytes
from hotcold.server.service import Service

LONGEST_SILENCE = 10.0  # seconds in a stream. Proxies wait 60 by default, and coding agents 300
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class Reply(Response, ABC):
    """A subclass gives the bodies of one dialect."""

    path = ""  # of its route, where that decides the shape of its errors
    names_events = False  # whether each event's type also stands in an `event:` line

    def __init__(
        self,
        service: Service,
        choices: Sequence[Choice],
        stream: bool,
        chat: ChatPrompt | None = None,
    ) -> None:
        super().__init__()
        self.service, self.choices, self._stream, self._chat = service, choices, stream, chat

    @abstractmethod
    def whole(self, pieces: Sequence[Piece]) -> Json:
        """The unstreamed body, from one piece for each choice."""

    @abstractmethod
    def events(self, index: int, piece: Piece) -> Iterable[Json]:
        """For one piece of one choice."""

    def opening(self) -> Iterable[Json]:
        """Sent at once, while the request may still wait in the queue."""
        return ()

    @abstractmethod
    def sign_of_life(self) -> Iterable[Json]:
        """Events that add nothing to the reply, for a stream that has been silent for long.

        A queue, a long prompt or a long call can outlast a client's patience. A comment would not
        do, since some clients count only events.
        """

    def closing(self) -> Iterable[Json | str]:
        return ()

    def failure(self, error: Exception) -> Json:
        """The event that ends a stream which cannot go on."""
        return describe(error, self.path)[1]

    def follow_up(self, choice: Choice) -> Sequence[int]:
        """The tokens that the next prompt is likely to begin with, once a choice has finished."""
        if self._chat:
            return self.service.model.chat.follow_up(self._chat.conversation, choice.reply)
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
        scope[CHOICES] = self.choices
        arrivals = Arrivals(self.service, self.choices, MOST_UNSENT)
        sending = self._send_events if self._stream else self._send_whole
        tasks = list(map(asyncio.create_task, (sending(arrivals, send), departure(receive))))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            arrivals.cancel_rest()
            scope[FAILED] = arrivals.failed
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()

    async def _take(self, arrivals: Arrivals) -> tuple[int, Piece]:
        index, piece = await arrivals.take()
        if piece.finish_reason:  # before the client hears of it, and sends its next turn
            await run_in_threadpool(self._look_ahead, self.choices[index])
        return index, piece

    def _look_ahead(self, choice: Choice) -> None:
        with suppress(Error):  # a template may refuse a chat that ends with a reply
            if tokens := self.follow_up(choice):
                self.service.batcher.expect(choice, tokens)

    async def _send_whole(self, arrivals: Arrivals, send: Send) -> None:
        joined = [Piece() for _ in self.choices]
        while arrivals.unfinished:
            index, piece = await self._take(arrivals)
            if piece.error:
                response = error_response(piece.error, self.path)
                break
            joined[index].join(piece)
        else:
            response = await run_in_threadpool(lambda: JSONResponse(self.whole(joined)))
        await send(_start(response.status_code, response.raw_headers))
        await send(_body(response.body, last=True))

    async def _send_events(self, arrivals: Arrivals, send: Send) -> None:
        clock = asyncio.get_running_loop().time
        await send(_start(200, _STREAM_HEADERS))
        if body := self._encoded(self.opening()):
            await send(_body(body))
        # Counted from the last bytes, since the pieces of a call that is held back send none.
        deadline = clock() + LONGEST_SILENCE
        while arrivals.unfinished:
            if await arrivals.wait(deadline) and clock() < deadline:
                index, piece = await self._take(arrivals)
                if piece.error:
                    await send(_body(self._encoded([self.failure(piece.error)]), last=True))
                    return
                body = await self._encoded_piece(index, piece)
            else:
                body = self._encoded(self.sign_of_life())
            if body:
                await send(_body(body))
                deadline = clock() + LONGEST_SILENCE
        await send(_body(self._encoded(self.closing()), last=True))

    async def _encoded_piece(self, index: int, piece: Piece) -> bytes:
        def encode() -> bytes:
            return self._encoded(self.events(index, piece))

        # A whole prompt's scores would hold up every other client.
        return await run_in_threadpool(encode) if piece.prompt_scores else encode()

    def _encoded(self, events: Iterable[Json | str]) -> bytes:
        lines = []
        for event in events:
            if self.names_events and isinstance(event, dict):
                lines.append(f"event: {event['type']}\n")
            # In ASCII, because some clients also split lines at U+2028.
            lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
        return "".join(lines).encode()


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


async def departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _start(status: int, headers: Iterable[tuple[bytes, bytes]]) -> Json:
    return {"type": "http.response.start", "status": status, "headers": list(headers)}


def _body(data: bytes | memoryview, last: bool = False) -> Json:
    return {"type": "http.response.body", "body": data, "more_body": not last}
