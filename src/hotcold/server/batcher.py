"""Drives an engine on a thread of its own, for a server."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from hotcold.engine.choice import Choice, Piece
from hotcold.engine.engine import Engine
from hotcold.errors import Error
from hotcold.server.turns import Turns

Deliver = Callable[[Choice, Piece], object]
_log = logging.getLogger("hotcold")


class Batcher:
    """Any thread may call its methods, which never wait for a step. Each takes effect before the
    next step begins."""

    def __init__(self, engine: Engine, turns: Turns | None = None) -> None:
        """Give the `turns` that it shares with other models' engines."""
        self._turns = turns or Turns()
        self.engine = engine  # other threads may only read its figures
        self._changed = threading.Condition()  # guards the rest
        self._wanted: dict[Choice, Deliver] = {}
        self._orders: list[Callable[[], None]] = []
        self._announced = 0  # tokens given to `expect` that the engine has not yet heard of
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """Sequences that are running, waiting or paused."""
        return len(self._wanted)

    @property
    def replay_tokens(self) -> int:
        """Of finished replies, still to be prefilled again."""
        with self._changed:
            idle = self.engine.scheduler.pool.idle[:]
            return self._announced + sum(len(slot.pending) for slot in idle)

    def submit(self, choices: Sequence[Choice], deliver: Deliver) -> None:
        """`deliver` is called on the engine's thread, and must return at once."""
        with self._changed:
            for choice in choices:
                choice.submitted, self._wanted[choice] = time.perf_counter(), deliver
            self._order(self.engine.add, choices)

    def cancel(self, choices: Sequence[Choice]) -> None:
        """They get no more pieces."""
        with self._changed:
            unfinished = [choice for choice in choices if self._wanted.pop(choice, None)]
            self._order(self.engine.cancel, unfinished)

    def pause(self, choices: Sequence[Choice]) -> None:
        """For a reader that has fallen behind. It may still get the current step's pieces."""
        self._order(self.engine.pause, choices)

    def resume(self, choices: Sequence[Choice]) -> None:
        self._order(self.engine.resume, choices)

    def expect(self, choice: Choice, tokens: Sequence[int]) -> None:
        """See `Engine.expect`."""

        def expect(choice: Choice) -> None:
            self.engine.expect(choice, tokens)
            with self._changed:
                self._announced -= len(tokens)

        with self._changed:
            self._announced += len(tokens)
            self._order(expect, [choice])

    def abort(self, error: Error) -> None:
        """Ends every sequence with this error."""
        with self._changed:
            choices = list(self._wanted)
            for choice in choices:
                self._deliver(choice, Piece(error=error))
            self._order(self.engine.cancel, choices)

    def close(self) -> None:
        """Unlike the rest it waits, until the prompt cache has been written."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _order(self, action: Callable[[Choice], None], choices: Sequence[Choice]) -> None:
        with self._changed:
            self._orders.extend(partial(action, choice) for choice in choices)
            self._changed.notify()

    def _run(self) -> None:
        try:
            self._step_until_closed()
        finally:
            self._turns.leave(self)
        self.engine.activity.settle()
        self.engine.close()

    def _step_until_closed(self) -> None:
        while self._follow_orders():
            events = self.engine.step()
            for error in {piece.error for _, piece in events if piece.error}:
                if not isinstance(error, Error):
                    _log.error("A step failed", exc_info=error)
                error.__traceback__ = None  # its frames would keep KV caches alive
            for choice, piece in events:
                self._deliver(choice, piece)
            if self.engine.idle:
                self.engine.activity.settle()
                self._turns.leave(self)

    def _follow_orders(self) -> bool:
        """Waits for one if the engine is idle, and then for its turn. False once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._orders or self._closed or not self.engine.idle)
        if not self._closed:
            self._turns.take(self)
        with self._changed:
            orders, self._orders = self._orders, []
        for order in orders:  # without the lock, since one may copy a KV cache
            order()
        return not self._closed

    def _deliver(self, choice: Choice, piece: Piece) -> None:
        with self._changed:
            deliver = self._wanted.pop(choice, None) if piece.last else self._wanted.get(choice)
            if deliver:
                deliver(choice, piece)
