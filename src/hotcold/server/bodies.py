"""Reads requests' bodies, within limits on each one's size and time and on the memory of all."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request

from hotcold.server.media import BodyWithoutMedia
from hotcold.server.refusal import Refusal
from hotcold.server.request_memory import RequestMemory, handler_bytes
from hotcold.server.settings import Settings
from hotcold.weights.lending import needed

T = TypeVar("T")

BODY_BYTES = "hotcold.body_bytes"  # the key in the ASGI scope for a body's size, without media
_SMALL = 16 << 10  # bytes; such a request never waits for larger ones, nor is refused for them
_SMALL_AT_ONCE = 32
_AT_ONCE = 256 << 10  # bytes that are searched for media before other clients get a turn
_LARGEST_HELD = 64  # times `max_body`, for all larger requests together


class Run(Protocol):
    async def __call__(self, handler: Callable[[bytes], T]) -> T: ...


class Bodies:
    """Only the event loop's thread may use it."""

    def __init__(self, settings: Settings, memory: RequestMemory) -> None:
        self._most, self._seconds = settings.max_body, settings.timeout
        self._most_received = settings.most_received
        self._most_held = max(min(_LARGEST_HELD * self._most, memory.for_bodies), self._most)
        self._held = 0  # bytes, of bodies that are arriving or wait for their handlers
        # Parsing takes many times a body's size, and holds up the engine's thread.
        self._large_turn = anyio.CapacityLimiter(1)
        # Not the default threads: replies need those, however many schemas wait to be compiled.
        self._small_turns = anyio.CapacityLimiter(min(_SMALL_AT_ONCE, memory.handlers))

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[Run]:
        """Begins once the whole body has come. What it gives runs a handler of it on a thread."""
        body = BodyWithoutMedia()
        kept = body.kept

        async def run(handler: Callable[[bytes], T]) -> T:
            limiter = self._large_turn if len(kept) > _SMALL else self._small_turns

            def handle() -> T:
                with needed(handler_bytes(len(kept))):
                    return handler(bytes(kept))

            return await anyio.to_thread.run_sync(handle, limiter=limiter)

        try:
            await self._read(request, body)
            request.scope[BODY_BYTES] = len(kept)
            yield run
        finally:
            self._held -= len(kept)
            kept.clear()  # an error's traceback would keep it

    async def _read(self, request: Request, body: BodyWithoutMedia) -> None:
        """A body that is too large is refused by its header, or else once that much has come."""
        self._check_size(int(request.headers.get("content-length", 0)), kept=0)
        try:
            async with asyncio.timeout(self._seconds):
                async for part in request.stream():
                    await self._take(part, body)
        except ClientDisconnect:
            message = "the client left before the end of its request"
            raise Refusal(message, code="incomplete_request") from None
        except TimeoutError:
            message = f"the request did not arrive within {self._seconds} s: see --timeout"
            raise Refusal(message, status=408, code="incomplete_request") from None

    async def _take(self, part: bytes, body: BodyWithoutMedia) -> None:
        for start in range(0, len(part), _AT_ONCE):
            if start:
                await asyncio.sleep(0)
            before = len(body.kept)
            with needed(_AT_ONCE):
                body.add(part[start : start + _AT_ONCE])
            self._held += len(body.kept) - before
            self._check_size(body.received, len(body.kept))
            if len(body.kept) > _SMALL and self._held > self._most_held:
                message = "the server is full: too many large requests are arriving"
                raise Refusal(message, status=429, code="queue_full")

    def _check_size(self, received: int, kept: int) -> None:
        if received > self._most_received:
            message = f"the request body is larger than {self._most_received} bytes"
            has_allowance = self._most_received > self._most
            raise Refusal(f"{message}: see --max-media" if has_allowance else message, status=413)
        if kept > self._most:
            message = f"the request body is larger than {self._most} bytes apart from its media"
            raise Refusal(f"{message}: see --max-body", status=413)
