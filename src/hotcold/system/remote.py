"""An object that lives in a process of its own, so that ending it gives all its memory back."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hotcold.system import remote_script
from hotcold.system.process import keep_full_speed
from hotcold.system.remote_script import GREETING, write
from hotcold.system.scripts import start_script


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
        self._process = start_script(remote_script.__file__, variables)
        assert self._process.stdin and self._process.stdout
        self._calls, self._answers = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        try:
            keep_full_speed(self.pid)
            for line in self._answers:  # a sitecustomize.py may print before the script starts
                if line.endswith(GREETING):
                    break
            self.call(maker, *arguments)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: object) -> Any:
        try:
            write(self._calls, (method, arguments))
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
        if code > 0xFFFF:  # a crash on Windows, which is looked up in this form
            return f"exit status 0x{code:08X}"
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
