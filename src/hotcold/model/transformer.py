"""The one transformer. Families differ only in config and weights, devices only in backend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend, FusedLayer
from hotcold.backends.protocol import Array, Backend, Handle, arrays_of, load_norm
from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.weights import HEAD_NORMS, LayerWeights, OuterWeights
from hotcold.model.cache import KVCache
from hotcold.model.ffn import Ffn, NeuronFfn, ThresholdFfn
from hotcold.model.head import Head as Head
from hotcold.model.head import HostHead
from hotcold.model.tally import Tally


@dataclass(frozen=True)
class Chunk:
    """One sequence's part in a step: the tokens that follow those in its cache."""

    cache: KVCache
    tokens: Sequence[int]
    sparse_from: int = 0  # the first position at which selectors apply
    outputs: int = 1  # how many of the last tokens need logits


class Span(NamedTuple):
    """Where one sequence lies in a batch of hidden states."""

    rows: slice
    start: int  # the position of its first token


class Batch(NamedTuple):
    """A step's tokens, one sequence after another."""

    hidden: np.ndarray  # (tokens, width)
    sparse: np.ndarray  # (tokens,) bool
    spans: list[Span]
    caches: list[KVCache]
    wanted: list[int]  # the tokens that need logits


class Layer:
    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        index: int,
        weights: LayerWeights,
        setting: float = 0,
        ffn: Ffn | None = None,
    ) -> None:
        self.backend, self.arrays, self.config = backend, arrays_of(backend), config
        self.norms = [load_norm(backend, n) for n in (weights.attention_norm, weights.ffn_norm)]
        self.more_norms = {name: load_norm(backend, n) for name, n in weights.more_norms.items()}
        self.sites = [backend.load_site(weights.sites[name]) for name in ("qkv", "out")]
        self.cutoffs = [weights.cutoff(name, setting) for name in ("qkv", "out")]
        self.window = config.windows[index] if config.windows else 0
        frequencies = (self.window and config.window_frequencies) or config.rope_frequencies
        self.frequencies = self.arrays.load(np.array(frequencies, np.float32))
        self.tally = Tally()
        kind = NeuronFfn if weights.neurons else ThresholdFfn
        self.ffn: Ffn = ffn or kind(backend, config, weights, setting, self.tally)
        # Weights push Python out of the caches, so each return to it is slow: decoding the usual
        # kind of layer takes one native call, which gives the same bits.
        self.fused: FusedLayer | None = None
        usual = config.block == "serial" and not self.more_norms and not ffn
        if usual and isinstance(backend, CpuBackend) and isinstance(self.ffn, ThresholdFfn):
            parts = self.norms, self.sites + self.ffn.sites, self.cutoffs + self.ffn.cutoffs
            self.fused = backend.fuse(config, *parts, self.frequencies, self.window)

    def run(
        self,
        hidden: Array,
        sparse: Array,
        spans: Sequence[Span],
        caches: Iterable[Handle],
    ) -> None:
        """Updates hidden, (tokens, width), in place. `sparse` flags the tokens that skip rows."""
        self.tally.tokens += len(hidden)
        if self.fused and len(hidden) == len(spans) == 1 and not self.tally.counting:
            self.tally.skipped += self.fused(
                hidden, bool(sparse[0]), next(iter(caches)), spans[0].start
            )
            return
        norm, eps, block = self.backend.norm, self.config.norm_eps, self.config.block
        first, second = self.norms
        skipped = self.backend.weights_skipped
        if block == "serial":
            self._attend(norm(hidden, first, eps), sparse, spans, caches, hidden)
            self._feed(norm(hidden, second, eps), sparse, hidden)
        elif block == "parallel":
            x = norm(hidden, first, eps)
            self._feed(norm(hidden, second, eps), sparse, hidden)
            self._attend(x, sparse, spans, caches, hidden)
        else:
            self._attend(hidden, sparse, spans, caches, hidden)
            hidden[:] = norm(hidden, first, eps)
            self._feed(hidden, sparse, hidden)
            hidden[:] = norm(hidden, second, eps)
        self.tally.skipped += self.backend.weights_skipped - skipped

    def _attend(
        self,
        x: Array,
        sparse: Array,
        spans: Sequence[Span],
        caches: Iterable[Handle],
        hidden: Array,
    ) -> None:
        ops, config, norms = self.backend, self.config, self.more_norms
        queries, size = config.heads * config.head_dim, config.head_dim
        x = ops.project(self.sites[0], x, self.cutoffs[0], sparse)
        if "query_norm" in norms:
            parts = x[:, :queries], x[:, queries : queries + config.kv_heads * size]
            for part, name in zip(parts, HEAD_NORMS, strict=True):
                heads = ops.norm(part.reshape(-1, size), norms[name], config.norm_eps)
                part[:] = heads.reshape(part.shape)
        mixed = self.arrays.empty((len(x), queries))
        limits = self.window, config.attention_cap
        for (rows, start), cache in zip(spans, caches, strict=True):
            ops.attend(x[rows], self.frequencies, cache, start, mixed[rows], *limits)
        after = norms.get("attention_output_norm")
        x = ops.project(self.sites[1], mixed, self.cutoffs[1], sparse, None if after else hidden)
        if after:
            hidden += ops.norm(x, after, config.norm_eps)

    def _feed(self, x: Array, sparse: Array, hidden: Array) -> None:
        after = self.more_norms.get("ffn_output_norm")
        x = self.ffn.run(x, hidden, sparse, None if after else hidden)
        if after:
            hidden += self.backend.norm(x, after, self.config.norm_eps)


class Transformer:
    chunk_tokens = 264  # of a prompt in a step: two panels of the matrix product, little memory

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        outer: OuterWeights,
        layers: Iterable[LayerWeights],
        setting: float = 0,
    ) -> None:
        self.backend, self.config, self.outer = backend, config, outer
        self.layers = [
            Layer(backend, config, i, weights, setting) for i, weights in enumerate(layers)
        ]
        self.head, self._skips = HostHead(backend, config, outer), setting > 0

    @property
    def bytes_read(self) -> int:
        """A running total of weights and KV cache, each token counted by itself."""
        return self.backend.bytes_read

    def tallies(self) -> list[Tally]:
        """Each layer's, up to date."""
        return [layer.tally for layer in self.layers]

    def count_firings(self, on: bool) -> None:
        """Whether the steps from now on add to the tallies' firing counts, which takes time."""
        for tally in self.tallies():
            tally.count_firings(on, self.config.ffn_width)

    def new_cache(self, capacity: int) -> KVCache:
        return KVCache(self.backend, self.config, capacity)

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Runs a batch of sequences. Returns the logits that each asks for, one after another."""
        spans: list[Span] = []
        tokens: list[int] = []
        positions: list[int] = []
        sparse: list[bool] = []
        wanted: list[int] = []
        for chunk in chunks:
            start = len(chunk.cache.tokens)
            end = start + len(chunk.tokens)
            if end > chunk.cache.capacity:
                raise InputError(f"{end} tokens do not fit a context of {chunk.cache.capacity}")
            spans.append(Span(slice(len(tokens), len(tokens) + end - start), start))
            tokens += chunk.tokens
            positions += range(start, end)
            sparse += (position >= chunk.sparse_from for position in range(start, end))
            wanted += range(len(tokens) - chunk.outputs, len(tokens))

        scale, caches = self.config.embedding_scale, [chunk.cache for chunk in chunks]
        hidden = self.outer.embed(np.array(tokens), np.array(positions), scale)
        batch = Batch(hidden, np.array(sparse), spans, caches, wanted)
        by_layer = zip(*(cache.layers for cache in caches), strict=True)
        for layer, held in zip(self.layers, by_layer, strict=True):
            layer.run(hidden, batch.sparse, spans, held)
        logits = self._logits(batch)
        # Last, so that an interrupted step leaves each cache as it was.
        for chunk in chunks:
            chunk.cache.tokens += chunk.tokens
        return logits

    def _logits(self, batch: Batch) -> np.ndarray:
        """The rest of a step, after the layers on the host."""
        return self._host_logits(batch.hidden[batch.wanted], batch)

    def _host_logits(self, hidden: np.ndarray, batch: Batch) -> np.ndarray:
        return self.head.logits(hidden, batch.sparse[batch.wanted] if self._skips else None)
