"""What a server needs of the system."""

import socket
import sys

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


def set_up_listener(listener: socket.socket) -> None:
    """Lets it take a port on which an earlier server's connections are still closing, and makes
    `::` mean IPv4's addresses too, as it does by default everywhere but on Windows."""
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Windows rebinds by default. There SO_REUSEADDR would share a port that is in use, and
    # SO_EXCLUSIVEADDRUSE would keep it from a restarted server.
    elif listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)


def why_not_bound(error: OSError) -> str:
    """Windows' own words for the two common causes name neither."""
    return _WINDOWS_REASONS.get(getattr(error, "winerror", 0)) or error.strerror or str(error)
