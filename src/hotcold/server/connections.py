"""Time-outs, which uvicorn lacks: for a request that never ends, and a reply that is never read."""

import asyncio
import time
from collections.abc import Callable, Collection

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 2048


class Connection(H11Protocol):
    """Knows how long it has waited for its client."""

    most = MOST_CONNECTIONS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._waiting_since, self._unsent = time.monotonic(), 0
        if len(self.connections) > self.most:
            # Clients that never finish a request must not keep out those that do.
            waiting = [c for c in self.connections if isinstance(c, Connection) and c.receiving]
            oldest = min(waiting, key=lambda connection: connection._waiting_since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    @property
    def receiving(self) -> bool:
        """Whether it is waiting for a request, or for the rest of one."""
        unsent = self.transport.get_write_buffer_size()
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not unsent

    def on_response_complete(self) -> None:
        self._waiting_since = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._waiting_since = time.monotonic()
        super().resume_writing()

    def waited(self) -> float:
        """Seconds for this request so far, or since the client last took a byte. Call it often."""
        unsent, now = self.transport.get_write_buffer_size(), time.monotonic()
        working = not (self.receiving or unsent)
        if working or unsent < self._unsent:
            self._waiting_since = now
        self._unsent = unsent
        return now - self._waiting_since


def drop(connections: Collection[object], chosen: Callable[[Connection], bool]) -> None:
    for connection in list(connections):
        if isinstance(connection, Connection) and chosen(connection):
            connection.transport.abort()
