"""Gemma 4's per-layer embeddings: after its FFN, a layer reads a row for the token itself."""

from hotcold.backends.protocol import Array, Backend, load_norm
from hotcold.config import ModelConfig
from hotcold.formats.weights import LayerInputWeights
from hotcold.model.batch import Batch


class LayerInput:
    def __init__(self, backend: Backend, config: ModelConfig, weights: LayerInputWeights) -> None:
        self._backend, self._config = backend, config
        self.table = weights.table  # on the host, like the embedding
        self._gate, self._projection = map(backend.load_rows, (weights.gate, weights.projection))
        self._norm = load_norm(backend, weights.norm)

    def run(self, hidden: Array, batch: Batch) -> None:
        ops, config = self._backend, self._config
        gates = ops.dot(self._gate, hidden)
        values = ops.activate(gates, batch.rows_of(self.table), config.activation)
        hidden += ops.norm(ops.dot(self._projection, values), self._norm, config.norm_eps)
