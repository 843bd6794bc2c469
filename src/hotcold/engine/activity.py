"""What a serving engine has done. One thread writes, and any may read."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hotcold.engine.scheduler import Step
from hotcold.formats.profile import Profile
from hotcold.model.transformer import Transformer


class Activity:
    def __init__(self, transformer: Transformer, counting: bool) -> None:
        self.counting, self._transformer = counting, transformer
        self.steps = Counter({"sparse": 0, "dense": 0, "automatic": 0})
        self.tokens = Counter({"prefill": 0, "decode": 0, "replay": 0, "cached": 0})
        # (layers, 3): block weights on the GPU, on the CPU and skipped, in steps that only decode.
        self.layers = np.zeros((transformer.config.layers, 3), np.int64)
        transformer.count_firings(counting)
        self._totals = self._read()

    @contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        kinds = [
            "replay"
            if job is None
            else "decode"
            if len(slot.tokens) >= job.prompt_length
            else "prefill"
            for job, slot, _, _ in step.parts
        ]
        if self.counting:  # a reply counted when it was generated
            self._transformer.count_firings(kinds != ["replay"])
        try:
            yield
        finally:
            before, self._totals = self._totals, self._read()
        self.steps[step.kernel] += 1
        for kind, part in zip(kinds, step.parts, strict=True):
            self.tokens[kind] += len(part.tokens)
        if set(kinds) == {"decode"}:
            self.layers = self.layers + self._totals - before

    def profile(self) -> Profile:
        """Firings since the start. A step in progress may be counted in only some layers."""
        counts = np.stack([tally.firings for tally in self._tallies])
        return Profile(counts, max(tally.counted_tokens for tally in self._tallies))

    def gpu_firings(self) -> int:
        """Those among them of neurons that are on the GPU."""
        return sum(int(t.firings[t.hot].sum()) for t in self._tallies if t.hot is not None)

    def _read(self) -> np.ndarray:
        self._tallies, size = self._transformer.tallies(), self._transformer.config.layer_weights
        return np.array(
            [(t.on_gpu, t.tokens * size - t.on_gpu - t.skipped, t.skipped) for t in self._tallies]
        )
