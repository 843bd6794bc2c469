"""The socket and the life of the server's process."""

import asyncio
import ipaddress
import logging
import signal
import socket
from contextlib import closing
from types import FrameType

import uvicorn

from hotcold.errors import InputError
from hotcold.progress import say
from hotcold.server.app import create_app
from hotcold.server.catalog import Catalog
from hotcold.server.connections import MOST_CONNECTIONS, Connection, drop
from hotcold.server.refusal import Refusal
from hotcold.server.request_log import StandardErrorLog
from hotcold.server.residency import Residency
from hotcold.system.process import TERMINATE, switch_threads_every
from hotcold.system.sockets import Listener, allow_connections, why_not_bound

# The engine's thread takes Python's lock again after each of a step's hundreds of kernels, and
# waits this long each time for a thread that is parsing a request. Python's default is 5 ms.
_SWITCH_SECONDS = 0.0002
_GRACE = 1  # second, for a client to be told why its connection is about to be dropped
_log = logging.getLogger("hotcold")


def bind(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a port in use is reported at once."""
    bound = None
    try:
        # With the protocol named, asyncio turns off Nagle's algorithm, which would delay tokens.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
        bound = Listener(family, kind, protocol)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        if bound:
            bound.close()
        reason = why_not_bound(error) if isinstance(error, OSError) else error
        raise InputError(f"cannot listen on {host} port {port}: {reason}") from None
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def listen(catalog: Catalog, bound: socket.socket, drain: int) -> None:
    """Serves until TERMINATE or Ctrl-C, then gives accepted requests `drain` seconds to finish."""
    Connection.most = allow_connections(MOST_CONNECTIONS)
    switch_threads_every(_SWITCH_SECONDS)
    app = create_app(catalog)
    config = uvicorn.Config(
        app,
        http=Connection,
        backlog=Connection.most // 4,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=drain + 5,
    )
    server = _Server(config, app.state.residency, drain, catalog.settings.timeout)
    # Uvicorn raises the signal again once it has drained. This makes that an ordinary exit.
    signal.signal(TERMINATE, server.handle_exit)
    bound.listen(config.backlog)
    host, port = bound.getsockname()[:2]
    if not (is_loopback(bound) or catalog.settings.api_key):
        say("Anyone who can reach this machine can use the model: consider --api-key.")
    names = ", ".join(offer.name for offer in catalog.offers)
    say(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}")
    with closing(StandardErrorLog()) as handler:
        _log.setLevel(logging.INFO)
        logging.root.addHandler(handler)  # also for uvicorn's and asyncio's warnings
        try:
            # Windows' default loop stops listening for good if a client resets its connection
            # before it is accepted, and leaks the sockets of those that reset later.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(server.serve([bound]))
        finally:
            logging.root.removeHandler(handler)


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, residency: Residency, drain: int, timeout: int
    ) -> None:
        super().__init__(config)
        self._residency, self._drain = residency, drain
        self._timeout, self._connections = timeout, self.server_state.connections

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # twice a second
            drop(self._connections, lambda each: each.waited() > self._timeout + _GRACE)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Sequences that outlast the drain end with an error that their clients can read."""
        if load := self._residency.load:
            noun = "sequence" if load == 1 else "sequences"
            _log.info(f"Finishing {load} {noun}; Ctrl-C stops at once.")
        drop(self._connections, lambda each: each.receiving)
        asyncio.get_running_loop().call_later(self._drain, self._abort)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT and self._residency.load:
            asyncio.get_running_loop().call_soon_threadsafe(self._abort)
        else:
            super().handle_exit(sig, frame)

    def _abort(self) -> None:
        self._residency.abort(Refusal("the server is shutting down", status=503))
        asyncio.get_running_loop().call_later(_GRACE, drop, self._connections, lambda each: True)
