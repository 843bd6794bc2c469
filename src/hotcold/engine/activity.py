"""What an engine has done. Only the engine calls the methods; any thread may read the figures."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotcold.engine.scheduler import Span
from hotcold.formats.profile import Profile
from hotcold.model.transformer import Transformer

_STALE = 0.1  # seconds


class Firings(NamedTuple):
    profile: Profile
    on_gpu: int  # of the profile's firings, those of neurons on the GPU
    hot: np.ndarray  # bool, in the shape of the counts: the neurons or experts on the GPU now


class Activity:
    def __init__(self, transformer: Transformer, counting: bool) -> None:
        self.counting, self._transformer = counting, transformer
        self.steps = 0
        self.tokens = Counter({"prefill": 0, "decode": 0, "replay": 0, "cached": 0})
        self.tokens["restored"] = 0  # of the cached ones, those that came from the prompt cache
        self.stored_bytes = 0  # written to the prompt cache
        self.drafted_tokens = self.accepted_tokens = 0
        # (layers, 3): block weights on the GPU, on the CPU and skipped, in steps that only decode.
        self.layers = np.zeros((transformer.config.layers, 3), np.int64)
        self.firings: Firings | None = None  # since the start, if counting
        self._sizes = [spec.weights for spec in transformer.config.layer_specs]
        transformer.count_firings(counting)
        self._totals, self._decoding, self._due = self._read(), False, 0.0

    def begin(self, spans: Sequence[Span]) -> bool:
        """Before a step. Returns whether it only decodes."""
        kinds = {span.kind for span in spans}
        decoding = kinds == {"decode"}
        if decoding != self._decoding or time.monotonic() > self._due:
            self.settle()
        self._decoding = decoding
        if self.counting:  # a reply counted when it was generated
            self._transformer.count_firings(kinds != {"replay"})
        return decoding

    def end(self, spans: Sequence[Span]) -> None:
        """After a step that succeeded."""
        self.steps += 1
        for span in spans:
            self.tokens[span.kind] += len(span.tokens)

    def count_draft(self, drafted: int, accepted: int) -> None:
        self.drafted_tokens += drafted
        self.accepted_tokens += accepted
        self.tokens["decode"] += accepted

    def settle(self) -> None:
        """Brings `layers` and `firings` up to date, which on a GPU is too slow for every step."""
        before, self._totals = self._totals, self._read()
        if self._decoding:
            self.layers = self.layers + self._totals - before
        self._due = time.monotonic() + _STALE

    def _read(self) -> np.ndarray:
        tallies = self._transformer.tallies()
        if self.counting:
            counts, tokens = np.stack([t.firings for t in tallies]), tallies[0].counted_tokens
            cold = np.zeros(counts.shape[1], bool)
            hot = np.stack([cold if t.hot is None else t.hot for t in tallies])
            # A step that failed may have counted firings but not its tokens.
            profile = Profile(np.minimum(counts, tokens), tokens)
            self.firings = Firings(profile, int(profile.counts[hot].sum()), hot)
        return np.array(
            [
                (t.on_gpu, t.tokens * size - t.on_gpu - t.skipped, t.skipped)
                for t, size in zip(tallies, self._sizes, strict=True)
            ]
        )
