"""What a serving engine has done. Only its thread calls the methods; any may read the figures."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from hotcold.engine.scheduler import Part, Step
from hotcold.formats.profile import Profile
from hotcold.model.transformer import Transformer

_STALE = 0.1  # seconds


class Firings(NamedTuple):
    profile: Profile
    on_gpu: int  # of the profile's firings, those of neurons on the GPU


class Activity:
    def __init__(self, transformer: Transformer, counting: bool) -> None:
        self.counting, self._transformer = counting, transformer
        self.steps = Counter({"sparse": 0, "dense": 0, "automatic": 0})
        self.tokens = Counter({"prefill": 0, "decode": 0, "replay": 0, "cached": 0})
        # (layers, 3): block weights on the GPU, on the CPU and skipped, in steps that only decode.
        self.layers = np.zeros((transformer.config.layers, 3), np.int64)
        self.firings: Firings | None = None  # since the start, if counting
        transformer.count_firings(counting)
        self._totals, self._decoding, self._due = self._read(), False, 0.0

    @contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        kinds = list(map(_kind, step.parts))
        decoding = set(kinds) == {"decode"}
        if decoding != self._decoding or time.monotonic() > self._due:
            self.settle()
        self._decoding = decoding
        if self.counting:  # a reply counted when it was generated
            self._transformer.count_firings(kinds != ["replay"])
        yield
        self.steps[step.kernel] += 1
        for kind, part in zip(kinds, step.parts, strict=True):
            self.tokens[kind] += len(part.tokens)

    def settle(self) -> None:
        """Brings `layers` and `firings` up to date, which on a GPU is too slow for every step."""
        before, self._totals = self._totals, self._read()
        if self._decoding:
            self.layers = self.layers + self._totals - before
        self._due = time.monotonic() + _STALE

    def _read(self) -> np.ndarray:
        tallies, size = self._transformer.tallies(), self._transformer.config.layer_weights
        if self.counting:
            counts, tokens = np.stack([t.firings for t in tallies]), tallies[0].counted_tokens
            pairs = zip(counts, tallies, strict=True)
            on_gpu = sum(int(row[t.hot].sum()) for row, t in pairs if t.hot is not None)
            # A step that failed may have counted firings but not its tokens.
            self.firings = Firings(Profile(np.minimum(counts, tokens), tokens), on_gpu)
        return np.array(
            [(t.on_gpu, t.tokens * size - t.on_gpu - t.skipped, t.skipped) for t in tallies]
        )


def _kind(part: Part) -> str:
    if part.job is None:
        return "replay"
    return "decode" if len(part.slot.tokens) >= part.job.prompt_length else "prefill"
