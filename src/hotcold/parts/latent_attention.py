"""Multi-head latent attention, from DeepSeek-V2 (arXiv 2405.04434).

A token caches one latent and one rotary key, which all heads share. A head's key is a matrix times
the latent, followed by the rotary key. Its value is another matrix times the latent.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionBackend
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.operators import Array, Handle, load_norm
from hotcold.parts.common.part import LoadedPart, Loading, Part
from hotcold.parts.common.specs import KvSpec, Rope, SiteSpec, check_fields
from hotcold.rows.base import Rows


@dataclass(frozen=True)
class LatentAttentionSpec(Part):
    width: int
    heads: int
    rank: int  # the size of the latent
    still_dim: int  # of the part of a head's query and key that does not rotate, which comes first
    value_dim: int
    frequencies: tuple[float, ...]  # as in `AttentionSpec`, for the part that rotates
    norm_eps: float  # of the norms of the latents
    query_rank: int = 0  # unless 0, the queries are made of a latent too, which is not cached

    kind = "latent_attention"
    input_norm = "attention_norm"
    on_gpu = True
    byte_matrices = ("latent.keys", "latent.values")

    def __post_init__(self) -> None:
        check_fields(self)
        for name, size in {"a latent": self.rank, "a rotary key": self.rotary_dim}.items():
            if size % 8 or not size:
                raise ModelError(f"{name} of size {size} is not supported: use a multiple of 8")

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def head_dim(self) -> int:
        """Of a query. Scores are divided by its square root."""
        return self.still_dim + self.rotary_dim

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def cached(self) -> int:
        """The elements that a token adds to the cache."""
        return self.rank + self.rotary_dim

    @cached_property
    def frequency_array(self) -> np.ndarray:
        return np.array(self.frequencies, np.float32)

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        """The first one's outputs are the queries or their latent, the latent, and the rotary
        key."""
        first = (self.query_rank or self.queries) + self.cached
        queries = SiteSpec("latent.queries", self.query_rank, self.queries, normed=False)
        return (
            SiteSpec("qkv", self.width, first, normed=True),
            *([queries] if self.query_rank else []),
            SiteSpec("out", self.values, self.width, normed=False),
        )

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Each head's rows follow those of the head before."""
        return {
            "latent.keys": (self.heads * self.still_dim, self.rank),
            "latent.values": (self.values, self.rank),
        }

    @cached_property
    def norms(self) -> dict[str, int]:
        sizes = {"latent.query_norm": self.query_rank, "latent.norm": self.rank}
        return {name: size for name, size in sizes.items() if size}

    @cached_property
    def kv(self) -> KvSpec:
        return KvSpec(
            kv_heads=1,
            head_dim=self.cached,
            window=0,
            source=None,
            queries=self.heads * self.cached,
            rope=Rope(self.frequencies, growth=0, growth_span=1),
            latent=True,
        )

    @cached_property
    def gpu_launches(self) -> int:
        """The store, the two matrices, the scores in splits, and their total."""
        return 5 + len(self.norms)

    def load(self, loading: Loading) -> "LatentAttention":
        return LatentAttention(self, loading)


class LatentBackend(AttentionBackend, Protocol):
    def load_latent(self, spec: LatentAttentionSpec, keys: Rows, values: Rows) -> Handle: ...

    def attend_latent(
        self, kernel: Handle, queries: Array, latents: Array, cache: Handle, start: int, out: Array
    ) -> None:
        """As `attend`. `latents` has each token's latent, after its norm, and its rotary key.
        Nothing has been rotated yet."""


class LatentAttention(LoadedPart):
    def __init__(self, spec: LatentAttentionSpec, loading: Loading) -> None:
        backend, weights = cast(LatentBackend, loading.backend), loading.weights
        self.spec, self._backend = spec, backend
        self._sites = loading.sites(spec.sites)
        self.first_site = self._sites[0]
        self._norms = {name: load_norm(backend, weights.norms[name]) for name in spec.norms}
        self._kernel = backend.load_latent(spec, *(weights.matrices[n] for n in spec.matrices))

    def new_state(self, capacity: int) -> Handle:
        return self._backend.new_cache(self.spec.kv, capacity)

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:
        self._backend.copy_cache(source, target, length)

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        ops, spec = self._backend, self.spec
        x = self._sites[0].project(x, batch)
        queries, latents = x[:, : -spec.cached], x[:, -spec.cached :]
        ops.norm_in_place(latents[:, : spec.rank], self._norms["latent.norm"], spec.norm_eps)
        if spec.query_rank:
            queries = ops.norm(queries, self._norms["latent.query_norm"], spec.norm_eps)
            queries = self._sites[1].project(queries, batch)
        mixed = ops.empty((len(x), spec.values))
        for (rows, start), cache in zip(batch.spans, states, strict=True):
            ops.attend_latent(self._kernel, queries[rows], latents[rows], cache, start, mixed[rows])
        return self._sites[-1].project(mixed, batch, add_to)
