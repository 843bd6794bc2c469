"""One engine's use of the prompt cache, and the time that it may take between steps."""

import os
import time
from collections.abc import Sequence

from hotcold.engine.activity import Activity
from hotcold.engine.prompt_cache.blocks import Blocks
from hotcold.engine.prompt_cache.folder import Folder, folder_of
from hotcold.engine.prompt_cache.identity import identity
from hotcold.engine.prompt_cache.restorer import Restorer
from hotcold.engine.prompt_cache.saver import Saver
from hotcold.engine.scheduler import Scheduler, Span
from hotcold.loading.loaded import LoadedModel

WRITING_SHARE = 0.025  # of the time that steps take
LEAST_READING = 0.05  # seconds between two steps, or as long as a step takes


class PromptCache:
    def __init__(
        self, model: LoadedModel, scheduler: Scheduler, activity: Activity, limit: int
    ) -> None:
        self._scheduler, device = scheduler, model.device

        def usable() -> bool:
            """Not once the weights have changed, or the model has left its GPU."""
            return model.failure is None and model.device == device

        def storable() -> bool:
            """Nor once `hotcold rm` has removed the model, and its prompts with it."""
            return usable() and os.path.exists(model.packed.path)  # noqa: PTH110

        def count_restored(tokens: int) -> None:
            activity.tokens["restored"] += tokens

        def count_stored(size: int) -> None:
            activity.stored_bytes += size

        blocks, folder = Blocks(folder_of(model.packed.path), identity(model)), Folder(limit)
        folder.tidy()
        snapshot = model.config.snapshot_bytes
        self._saver = scheduler.pool.keeper = Saver(
            blocks, folder, snapshot, storable, count_stored
        )
        scheduler.restorer = Restorer(blocks, snapshot, usable, count_restored).begin
        self._last_step = 0.0  # seconds
        self._allowance = 0.0  # seconds that writing may take now; below 0, those that it owes

    @property
    def busy(self) -> bool:
        return self._saver.behind or bool(self._scheduler.restoring)

    def work(self, stepping: bool) -> None:
        """Before a step, or in place of one. Reading comes first, since a request waits for it."""
        if self._scheduler.restoring:
            deadline = time.perf_counter() + max(LEAST_READING, self._last_step if stepping else 0)
            while self._scheduler.restore_some() and time.perf_counter() < deadline:
                pass
        elif not stepping:
            self._allowance = 0
            if self._saver.behind:
                self._saver.write_one()
        else:
            while self._saver.behind and self._allowance > 0:
                start = time.perf_counter()
                self._saver.write_one()
                self._allowance -= time.perf_counter() - start

    def after_step(self, spans: Sequence[Span], seconds: float) -> None:
        """Once the states hold the spans, and before the scheduler hears of that."""
        # Nothing is saved up, or a short reply would pay for the long prompt before it.
        self._allowance = min(self._allowance, 0) + WRITING_SHARE * seconds
        self._last_step, start = seconds, time.perf_counter()
        for span in spans:
            slot, end = span.slot, span.start + len(span.tokens)  # without any guesses
            length = min(end, self._scheduler.pool.exact_length(slot))
            if span.job is None:
                self._saver.note(slot, length, finished=len(span.tokens) == len(slot.pending))
            else:
                self._saver.note(slot, length, finished=span.start < slot.prompt_length <= end)
            self._saver.before_sliding(slot)
        self._allowance -= time.perf_counter() - start

    def close(self) -> None:
        """Writes all that is left."""
        pool = self._scheduler.pool
        for slot in (*pool.busy, *(slot for slot in pool.idle if slot.pending)):
            self._saver.note(slot, pool.exact_length(slot), finished=True)
        self._saver.write_all()
