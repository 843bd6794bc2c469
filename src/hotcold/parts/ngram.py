"""N-gram embeddings, as in Qwen4. `backends/reference_ngram.py` has their arithmetic.

A token's rows of a table give a value, and a key for each stream of the residual. Each stream takes
the value as far as it agrees with its key, and a short convolution of what it took before.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.ngrams import NGramTable
from hotcold.parts.common.operators import Array
from hotcold.parts.common.part import Loading
from hotcold.parts.common.specs import SiteSpec
from hotcold.parts.recurrent import RecurrentBackend, RecurrentSpec, WithSnapshots


@dataclass(frozen=True)
class NGramSpec(RecurrentSpec):
    """The convolution's past inputs are a state, so this part has a layer to itself."""

    width: int
    streams: int = field()
    ngrams: NGramTable = field()
    taps: int = field()
    norm_eps: float = 1e-6

    kind = "ngram"
    input_norm = None
    on_gpu = False  # its table is on the host's disk, and models have it among their first layers

    def __post_init__(self) -> None:
        self.check()
        if self.width % 8 or self.taps < 2:
            raise ModelError("n-grams need a width that is a multiple of 8, and 2 taps or more")

    @property
    def dilation(self) -> int:
        """The tokens from one tap to the next, which therefore share no n-gram."""
        return self.ngrams.longest

    @property
    def channels(self) -> int:
        return self.streams * self.width

    @property
    def values(self) -> int:
        return self.channels

    @property
    def inputs(self) -> int:
        """The keys, and then the value."""
        return self.channels + self.width

    @property
    def rates(self) -> int:
        """The residual takes their place."""
        return self.channels

    @property
    def matrix_floats(self) -> int:
        return 0

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        looked_up = self.ngrams.heads * self.ngrams.length
        return (SiteSpec("key_value", looked_up, self.inputs, normed=True),)

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        return {}

    @cached_property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        """The weights of three RMSNorms, which take each stream by itself."""
        norms = (f"ngram.{name}_norm" for name in ("key", "query", "convolution"))
        convolution = {"ngram.convolution": (self.taps, self.channels)}  # the oldest token's first
        return {**convolution, **dict.fromkeys(norms, (self.channels,))}

    @cached_property
    def snapshot_bytes(self) -> int:
        return 4 * (self.taps - 1) * self.dilation * self.channels

    def load(self, loading: Loading) -> "NGram":
        return NGram(self, loading)


class NGram(WithSnapshots):
    def __init__(self, spec: NGramSpec, loading: Loading) -> None:
        self._backend = backend = cast(RecurrentBackend, loading.backend)
        (self._site,) = loading.sites(spec.sites)
        self._kernel = backend.load_recurrence(spec, loading.weights.vectors)
        table, rows, self._size = spec.ngrams, loading.weights.ngrams, spec.sites[0].inputs
        assert rows

        # Not a method: a program keeps it, and that cycle would keep a closed model's file open.
        def look_up(batch: Batch) -> np.ndarray:
            return rows.decode(table.numbers_in(batch).ravel()).reshape(len(batch.tokens), -1)

        self._look_up = look_up

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        assert add_to is not None, "its output has no norm"
        keys_and_value = self._site.project(batch.made_by(self._look_up, self._size), batch)
        add_to += self._backend.recur(self._kernel, keys_and_value, x, batch, states)
        return add_to
