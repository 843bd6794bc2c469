"""What a server needs of the system."""

import resource
import socket


def allow_open_files(wanted: int) -> int:
    """Raises the limit on open files if it must and can. Returns how many of `wanted` it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


def allow_rebinding(listener: socket.socket) -> None:
    """Lets it take a port on which an earlier server's connections are still closing."""
    if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows it would share the port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
