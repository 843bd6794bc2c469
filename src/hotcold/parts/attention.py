"""Causal attention, whose state is a KV cache."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self, cast

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.operators import Array, Backend, Handle, load_norm
from hotcold.parts.common.part import LoadedPart, Loading, Part
from hotcold.parts.common.specs import IndexSpec as IndexSpec
from hotcold.parts.common.specs import KvSpec, Rope, SiteSpec, check_fields
from hotcold.parts.common.weights import Norm


@dataclass(frozen=True)
class AttentionSpec(Part):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    # RoPE's, in radians per position. Frequency j rotates elements j and j + head_dim / 2 of a
    # head. It is zero where they do not rotate, and all are in a layer without positions.
    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...] = ()  # LongRoPE: for contexts above `short_context`
    short_context: int | None = None
    window: int = 0  # the positions that a token sees, or 0 for all
    cap: float = 0  # unless 0, scores become cap * tanh(score / cap)
    gated: bool = False  # whether the sigmoid of a gate multiplies each of the heads' outputs
    # A query at position p is multiplied by 1 + growth * ln(1 + p // growth_span).
    growth: float = 0
    growth_span: int = 1
    sinks: bool = False  # whether each head has a score that joins the softmax but has no value
    qk_norms: str | None = None  # before RoPE: of each "head", or of the "whole" of all heads
    value_norm: bool = False  # whether each head of values is scaled to an RMS of 1
    keys_as_values: bool = False  # whether one projection gives both, before their norms
    kv_source: int | None = None  # the earlier layer whose keys and values it shares, having none
    normed_output: bool = False
    index: IndexSpec | None = None  # without one, a token sees all positions in its window

    kind = "attention"
    input_norm = "attention_norm"
    on_gpu = True

    def __post_init__(self) -> None:
        check_fields(self)
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads")
        if self.head_dim % 8:
            raise ModelError(f"head size {self.head_dim} is not supported: use a multiple of 8")
        long = self.long_frequencies if self.short_context else self.frequencies
        if {2 * len(self.frequencies), 2 * len(long)} != {self.head_dim}:
            raise ModelError(f"the rotary frequencies do not fit a head of size {self.head_dim}")
        if self.index and 2 * self.rotating_pairs > self.index.head_dim:
            raise ModelError(f"an index's head cannot rotate {2 * self.rotating_pairs} elements")
        if self.index and (self.window or self.cap or self.growth or self.sinks or not self.keys):
            raise ModelError("an index needs plain attention, with keys of its own")

    @property
    def rotating_pairs(self) -> int:
        """The frequencies up to the last that is not zero."""
        return max((j + 1 for j, speed in enumerate(self.frequencies) if speed), default=0)

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        """The elements of the keys that it makes for a token."""
        return self.kv_heads * self.head_dim if self.kv_source is None else 0

    @cached_property
    def frequency_array(self) -> np.ndarray:
        return np.array(self.frequencies, np.float32)

    @cached_property
    def output_norm(self) -> str | None:
        return "attention_output_norm" if self.normed_output else None

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        """The first one's outputs are the queries, then any keys, values and gates."""
        values = 0 if self.keys_as_values else self.keys
        gates = self.queries if self.gated else 0
        return (
            SiteSpec("qkv", self.width, self.queries + self.keys + values + gates, normed=True),
            SiteSpec("out", self.queries, self.width, normed=False),
        )

    @cached_property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        return {"sinks": (self.heads,)} if self.sinks else {}

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """An index's outputs are its queries, then its key. Rounding would change its picks."""
        if not (index := self.index):
            return {}
        return {"index.projection": (index.queries + index.head_dim, self.width)}

    @cached_property
    def norms(self) -> dict[str, int]:
        if not (index := self.index):
            return self.head_norms
        return self.head_norms | dict.fromkeys(
            ("index.query_norm", "index.key_norm"), index.head_dim
        )

    @cached_property
    def head_norms(self) -> dict[str, int]:
        sizes = {"query_norm": self.queries, "key_norm": self.keys} if self.qk_norms else {}
        whole = self.qk_norms == "whole"
        return {name: size if whole else self.head_dim for name, size in sizes.items() if size}

    @cached_property
    def kv(self) -> KvSpec:
        return KvSpec(
            self.kv_heads,
            self.head_dim,
            window=self.window,
            source=self.kv_source,
            queries=self.queries,
            rope=Rope(self.frequencies, self.growth, self.growth_span),
            indexer=self.index,
        )

    @cached_property
    def gpu_launches(self) -> int:
        count = 2 + len(self.head_norms)  # the scores in splits, and their total
        if self.index:
            count += 6  # its product and its norm, two stores, the groups' ranks and the best ones
        if self.gated:
            count += 1
        if self.keys and self.value_norm:
            count += 1
        if self.keys and self.keys_as_values:
            count += 2  # copies
        return count

    def load(self, loading: Loading) -> "Attention":
        return Attention(self, loading)

    def for_context(self, context: int) -> Self:
        """LongRoPE is chosen once, by the context: changing it midway would spoil the KV cache."""
        if self.short_context and context > self.short_context:
            return replace(self, frequencies=self.long_frequencies)
        return self

    def reading(self, source: int) -> Self:
        return self if self.kv_source is None else replace(self, kv_source=source)


class AttentionBackend(Backend, Protocol):
    """A GPU has no caches to make or copy, since its sequences share the stage's pools."""

    def new_cache(self, spec: KvSpec, capacity: int) -> Handle:
        """Room for one layer's keys and values of one sequence."""

    def copy_cache(self, source: Handle, target: Handle, length: int) -> None:
        """Copies at least the first `length` positions, which both caches have room for."""

    def attend(
        self,
        spec: AttentionSpec,
        qkv: Array,
        cache: Handle,
        start: int,
        out: Array,
        sinks: Array | None = None,
    ) -> None:
        """Causal attention for one sequence's tokens from position `start`, which it caches."""

    def load_indexed(self, spec: AttentionSpec, key_norm: np.ndarray, eps: float) -> Handle:
        """`key_norm` is the weight of the norm of the groups' keys."""

    def attend_indexed(
        self, kernel: Handle, qkv: Array, index: Array, cache: Handle, start: int, out: Array
    ) -> None:
        """As `attend`. `index` has each token's index queries, after their norm, and its key."""


class _Index:
    def __init__(self, backend: AttentionBackend, spec: AttentionSpec, loading: Loading) -> None:
        weights, self._backend, self._eps = loading.weights, backend, loading.norm_eps
        self._projection = backend.load_rows(weights.matrices["index.projection"])
        self._query_norm = load_norm(backend, weights.norms["index.query_norm"])
        self.kernel = backend.load_indexed(spec, weights.norms["index.key_norm"].weight, self._eps)

    def project(self, x: Array) -> Array:
        index, size = self._backend.exact_dot(self._projection, x), len(self._query_norm.weight)
        self._backend.norm_in_place(index[:, :-size], self._query_norm, self._eps)
        return index


class Attention(LoadedPart):
    def __init__(self, spec: AttentionSpec, loading: Loading) -> None:
        backend, weights = cast(AttentionBackend, loading.backend), loading.weights
        self.spec, self._backend, self._eps = spec, backend, loading.norm_eps
        self.sites = loading.sites(spec.sites)
        self.first_site = self.sites[0]
        self.sinks = backend.load(weights.vectors["sinks"]) if spec.sinks else None
        norms = {name: weights.norms[name] for name in spec.head_norms}
        if spec.value_norm and spec.keys:
            norms["value_norm"] = Norm(np.ones(spec.head_dim, np.float32))
        self.norms = {name: load_norm(backend, norm) for name, norm in norms.items()}
        keys, values = spec.queries, spec.queries + spec.keys  # where they start
        self._gates = values + spec.keys
        self._columns = {
            "query_norm": slice(keys),
            "key_norm": slice(keys, values),
            "value_norm": slice(values, self._gates),
        }
        self._index = _Index(backend, spec, loading) if spec.index else None

    def new_state(self, capacity: int) -> Handle | None:
        """None if it shares another layer's: it is then run with that one."""
        return self._backend.new_cache(self.spec.kv, capacity) if self.spec.keys else None

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:
        if self.spec.keys:
            self._backend.copy_cache(source, target, length)

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        ops, spec, gates = self._backend, self.spec, self._gates
        index = self._index.project(x) if self._index else None
        x = self.sites[0].project(x, batch)
        if spec.keys_as_values and spec.keys:
            both, x = x, ops.empty((len(x), gates))
            x[:, : -spec.keys], x[:, -spec.keys :] = both, both[:, -spec.keys :]
        for name, norm in self.norms.items():
            ops.norm_in_place(x[:, self._columns[name]], norm, self._eps)
        mixed = ops.empty((len(x), spec.queries))
        for (rows, start), cache in zip(batch.spans, states, strict=True):
            qkv, out = x[rows, :gates], mixed[rows]
            if self._index and index is not None:
                ops.attend_indexed(self._index.kernel, qkv, index[rows], cache, start, out)
            else:
                ops.attend(spec, qkv, cache, start, out, self.sinks)
        if spec.gated:
            mixed = ops.activate(x[:, gates:], mixed, "sigmoid")
        return self.sites[1].project(mixed, batch, add_to)
