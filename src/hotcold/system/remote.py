"""An object that lives in a process of its own, so that ending it gives all its memory back.

This file is also that process's script, so it imports nothing of hotcold.
"""

import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

_GREETING = b"hotcold: the answers begin here\n"


class ProcessLost(Exception):
    """The process has ended, and answers no more calls."""


class CallFailed(Exception):
    """The call raised an exception, whose type and message this has. The process goes on."""


class RemoteObject:
    """One thread at a time may call it. Any thread may ask for `ending`, or `kill` it.

    The process ends when this one does, in whatever way, since its standard input then closes.
    """

    def __init__(self, maker: str, arguments: tuple[Any, ...], variables: Mapping[str, str]):
        """Waits for `maker`, named as "module:name", to make the object. `variables` are added to
        the process's environment."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **variables},
            start_new_session=True,  # Ctrl-C in the terminal is not for this process
        )
        assert self._process.stdin and self._process.stdout
        self._calls, self._answers = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        try:
            for line in self._answers:  # a sitecustomize.py may print before the script starts
                if line.endswith(_GREETING):
                    break
            self.call(maker, *arguments)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: object) -> Any:
        try:
            _write(self._calls, (method, arguments))
            failure, result = pickle.load(self._answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            self._process.wait()
            raise ProcessLost(self.ending) from None
        if failure:
            raise CallFailed(failure)
        return result

    @property
    def ending(self) -> str | None:
        """How the process ended, or None while it runs."""
        if (code := self._process.poll()) is None:
            return None
        return f"signal {-code}" if code < 0 else f"exit status {code}"

    def kill(self) -> None:
        """Does not wait. A call in progress raises ProcessLost."""
        self._process.kill()

    def close(self) -> None:
        """Ends the process, and waits for it. No call may be in progress, or follow."""
        self.kill()
        self._process.wait()
        self._answers.close()
        with suppress(OSError):  # it may hold the rest of a call that nobody read
            self._calls.close()


def _write(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _be_the_child() -> None:
    # A service manager signals every process of a service, and the parent may still need this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # The pipes move to other descriptors, so that no library can read or print on them.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    answers.write(_GREETING)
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
        _write(answers, (failure, result))


if __name__ == "__main__":
    _be_the_child()
