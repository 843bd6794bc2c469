"""The pieces of a request's sequences, on their way from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from hotcold.engine.choice import Choice, Piece
from hotcold.server.service import Service


class Arrivals:
    """Starts the sequences, and pauses them while `most` of their pieces wait to be taken."""

    def __init__(self, service: Service, choices: Sequence[Choice], most: int) -> None:
        self._batcher, self._metrics, self._most = service.batcher, service.metrics, most
        self.unfinished = {choice: index for index, choice in enumerate(choices)}
        self.failed = False
        self._waiting: deque[tuple[Choice, Piece]] = deque()
        self._arrived = asyncio.Event()
        self._paused = False
        self._loop = asyncio.get_running_loop()
        self._batcher.submit(choices, self._deliver)

    async def wait(self, deadline: float | None = None) -> bool:
        """Waits for a piece, or until the loop's clock shows `deadline`. Says whether one came."""
        if not self._waiting:
            self._resume()
            self._arrived.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._arrived.wait()
        return bool(self._waiting)

    async def take(self) -> tuple[int, Piece]:
        """The next piece, and the index of its choice."""
        await self.wait()
        choice, piece = self._waiting.popleft()
        index = self.unfinished[choice]
        if piece.last:
            del self.unfinished[choice]
            self._metrics.finished.labels(piece.finish_reason or "error").inc()
            if choice.first_token:
                self._metrics.first_token.observe(choice.first_token - choice.submitted)
        return index, piece

    def cancel_rest(self) -> None:
        self._batcher.cancel(list(self.unfinished))
        self._metrics.finished.labels("cancelled").inc(len(self.unfinished))

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._batcher.resume(list(self.unfinished))

    def _deliver(self, choice: Choice, piece: Piece) -> None:
        """On the engine's thread."""
        self._loop.call_soon_threadsafe(self._arrive, choice, piece)

    def _arrive(self, choice: Choice, piece: Piece) -> None:
        self._waiting.append((choice, piece))
        self._arrived.set()
        if piece.error:
            self.failed = True
        if len(self._waiting) >= self._most and not self._paused:
            self._paused = True
            self._batcher.pause(list(self.unfinished))
