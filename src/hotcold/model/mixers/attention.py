"""Causal attention, whose state is a KV cache."""

from collections.abc import Iterable

from hotcold.backends.protocol import Array, Backend, Handle, arrays_of, load_norm
from hotcold.formats.weights import HEAD_NORMS, LayerWeights
from hotcold.layer_spec import AttentionSpec
from hotcold.model.batch import Batch


class Attention:
    def __init__(
        self, backend: Backend, spec: AttentionSpec, weights: LayerWeights, setting: float
    ) -> None:
        self.backend, self.arrays, self.spec = backend, arrays_of(backend), spec
        self.sites = [backend.load_site(weights.sites[site.name]) for site in spec.sites]
        self.cutoffs = [weights.cutoff(site, setting) for site in spec.sites]
        norms = weights.more_norms
        self.head_norms = [load_norm(backend, norms[name]) for name in HEAD_NORMS if name in norms]

    def new_state(self, capacity: int) -> Handle:
        return self.backend.new_cache(self.spec, capacity)

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:
        self.backend.copy_cache(source, target, length)

    def run(self, x: Array, batch: Batch, states: Iterable[Handle], add_to: Array | None) -> Array:
        ops, spec = self.backend, self.spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        x = ops.project(self.sites[0], x, self.cutoffs[0], batch.sparse)
        if self.head_norms:
            parts = x[:, :queries], x[:, queries : queries + keys]
            for part, norm in zip(parts, self.head_norms, strict=True):
                heads = ops.norm(part.reshape(-1, len(norm.weight)), norm, spec.norm_eps)
                part[:] = heads.reshape(part.shape)
        mixed, gates = self.arrays.empty((len(x), queries)), queries + 2 * keys
        for (rows, start), cache in zip(batch.spans, states, strict=True):
            ops.attend(spec, x[rows, :gates], cache, start, mixed[rows])
        if spec.gated:
            mixed = ops.activate(x[:, gates:], mixed, "sigmoid")
        return ops.project(self.sites[1], mixed, self.cutoffs[1], batch.sparse, add_to)
