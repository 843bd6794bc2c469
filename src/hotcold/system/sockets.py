"""What a server needs of the system."""

import errno
import socket
import sys
from typing import Any

_WSAEACCES, _WSAEADDRINUSE = 10013, 10048
_WINDOWS_REASONS = {
    _WSAEADDRINUSE: "Address already in use",
    _WSAEACCES: (
        "another program has that port to itself, or Windows has reserved it, as it does for "
        "Hyper-V and WSL: choose another with --port"
    ),
}

if sys.platform == "win32":

    def allow_connections(wanted: int) -> int:
        """Python's `select` takes 512 sockets there, and the event loop has a few of its own."""
        return min(wanted, 500)

else:
    import resource

    def allow_connections(wanted: int) -> int:
        """Raises the limit on open files if it must and can. Returns how many that allows."""
        # As many files again are for the model's own, and for connections that arrive in a burst.
        files = 2 * wanted
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < files:
            files = files if hard == resource.RLIM_INFINITY else min(files, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        return files // 2


class Listener(socket.socket):
    """A socket to bind, which behaves on Windows as it does elsewhere."""

    def bind(self, address: Any, /) -> None:
        """It may take a port on which an earlier server's connections are still closing."""
        if sys.platform != "win32":
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        else:
            # Windows allows that by default. There SO_REUSEADDR would share a port that is in use,
            # and SO_EXCLUSIVEADDRUSE would keep it from a restarted server.
            self._check_overlapping(*address[:2])
            if self.family == socket.AF_INET6:  # so that `::` means IPv4's addresses too
                self.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().bind(address)

    def _check_overlapping(self, host: str, port: int) -> None:
        """Windows lets one program have a port on all addresses and another on one of them, which
        then takes the first one's clients. It refuses only the same address twice."""
        is_v6 = self.family == socket.AF_INET6
        everywhere, loopback = ("::", "::1") if is_v6 else ("0.0.0.0", "127.0.0.1")
        with socket.socket(self.family) as trial:
            trial.bind((loopback if host == everywhere else everywhere, port))

    def accept(self) -> tuple[socket.socket, Any]:
        """asyncio expects one error for a client that has left already, and logs any other."""
        try:
            return super().accept()
        except OSError as error:
            if error.errno in (errno.ECONNRESET, errno.ENOTCONN):
                raise ConnectionAbortedError from error
            raise


def why_not_bound(error: OSError) -> str:
    """Windows' own words for the two common causes name neither."""
    return _WINDOWS_REASONS.get(getattr(error, "winerror", 0)) or error.strerror or str(error)
