"""Per-layer embeddings, as in Gemma 4: the layer reads a row for the token itself.

It adds `norm(projection(activation(gate(residual)) * table[token]))`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.operators import Array
from hotcold.parts.common.part import LoadedPart, Loading, Part
from hotcold.parts.common.specs import check_activation, check_fields


@dataclass(frozen=True)
class LayerEmbeddingSpec(Part):
    width: int
    vocab_size: int
    size: int  # of a row
    activation: str

    kind = "layer_embedding"
    output_norm = "input.norm"
    on_gpu = True
    gpu_launches = 3

    def __post_init__(self) -> None:
        check_fields(self)
        check_activation(self.activation)

    @cached_property
    def tables(self) -> dict[str, tuple[int, int]]:
        return {"input.table": (self.vocab_size, self.size)}

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        return {"input.gate": (self.size, self.width), "input.projection": (self.width, self.size)}

    def load(self, loading: Loading) -> "LayerEmbedding":
        return LayerEmbedding(self, loading)

    def with_activation(self, name: str) -> Self:
        return replace(self, activation=name)


class LayerEmbedding(LoadedPart):
    def __init__(self, spec: LayerEmbeddingSpec, loading: Loading) -> None:
        backend, weights = loading.backend, loading.weights
        self._backend, self._activation = backend, spec.activation
        self._table = weights.tables["input.table"]
        self._gate, self._projection = (
            backend.load_rows(weights.matrices[name]) for name in spec.matrices
        )

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        assert add_to is None, "its output has a norm"
        ops = self._backend
        values = ops.activate(ops.dot(self._gate, x), batch.rows_of(self._table), self._activation)
        return ops.dot(self._projection, values)
