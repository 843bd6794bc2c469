"""The process of a `RemoteObject`. It is run by its path, so it imports nothing of hotcold."""

import os
import pickle
import pkgutil
import queue
import signal
import threading
from typing import IO, Any

GREETING = b"hotcold: the answers begin here\n"


def write(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _main() -> None:
    # A service manager signals every process of a service, and the parent may still need this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # The pipes move to other descriptors, so that no library can read or print on them. On
    # Windows, a library that merely examined a pipe would wait for the thread that is reading it.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    answers.write(GREETING)
    answers.flush()
    waiting: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        """On a thread, so that the parent's end is noticed in the middle of a call too."""
        try:
            while True:
                waiting.put(pickle.load(calls))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    made = None
    while True:
        name, arguments = waiting.get()
        failure = result = None
        try:
            if made is None:
                made = pkgutil.resolve_name(name)(*arguments)
            else:
                result = getattr(made, name)(*arguments)
        except Exception as error:
            failure = " ".join(f"{type(error).__name__}: {error}".split())
        write(answers, (failure, result))


if __name__ == "__main__":
    _main()
