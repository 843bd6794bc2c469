"""Causal attention, whose state is a KV cache."""

from collections.abc import Iterable

import numpy as np

from hotcold.backends.protocol import Array, Backend, Handle, arrays_of, load_norm
from hotcold.formats.weights import HEAD_NORMS, LayerWeights, Norm
from hotcold.layer_spec import AttentionSpec
from hotcold.model.batch import Batch


class Attention:
    def __init__(
        self, backend: Backend, spec: AttentionSpec, weights: LayerWeights, setting: float
    ) -> None:
        self.backend, self.arrays, self.spec = backend, arrays_of(backend), spec
        self.sites = [backend.load_site(weights.sites[site.name]) for site in spec.sites]
        self.cutoffs = [weights.cutoff(site, setting) for site in spec.sites]
        norms = [weights.more_norms[name] for name in HEAD_NORMS if name in weights.more_norms]
        if spec.value_norm and spec.lender is None:
            norms.append(Norm(np.ones(spec.head_dim, np.float32)))
        self.head_norms = [load_norm(backend, norm) for norm in norms]

    def new_state(self, capacity: int) -> Handle:
        """None if it borrows: it is then run with its lender's."""
        return self.backend.new_cache(self.spec, capacity) if self.spec.lender is None else None

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:
        if self.spec.lender is None:
            self.backend.copy_cache(source, target, length)

    def norm_heads(self, heads: Array, norm: Norm) -> None:
        normed = self.backend.norm(heads.reshape(-1, len(norm.weight)), norm, self.spec.norm_eps)
        heads[:] = normed.reshape(heads.shape)

    def run(self, x: Array, batch: Batch, states: Iterable[Handle], add_to: Array | None) -> Array:
        ops, spec = self.backend, self.spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        gates = queries + (2 * keys if spec.lender is None else 0)  # where they start
        x = ops.project(self.sites[0], x, self.cutoffs[0], batch.sparse)
        if spec.keys_as_values and spec.lender is None:
            both, x = x, self.arrays.empty((len(x), gates))
            x[:, :-keys], x[:, -keys:] = both, both[:, -keys:]
        parts = x[:, :queries], x[:, queries : queries + keys], x[:, queries + keys : gates]
        for part, norm in zip(parts, self.head_norms, strict=False):
            self.norm_heads(part, norm)
        mixed = self.arrays.empty((len(x), queries))
        for (rows, start), cache in zip(batch.spans, states, strict=True):
            ops.attend(spec, x[rows, :gates], cache, start, mixed[rows])
        if spec.gated:
            mixed = ops.activate(x[:, gates:], mixed, "sigmoid")
        return ops.project(self.sites[1], mixed, self.cutoffs[1], batch.sparse, add_to)
