"""From the last hidden state to logits."""

import numpy as np

from hotcold.backends.protocol import Array, Backend, load_norm
from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.formats.weights import Cutoff, OuterWeights, Site


class Head:
    def __init__(self, backend: Backend, config: ModelConfig, weights: OuterWeights) -> None:
        self.backend, self.eps = backend, config.norm_eps
        self.norm = weights.final_norm and load_norm(backend, weights.final_norm)
        self.rows, self.cap = backend.load_rows(weights.head), config.logit_cap

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return self.capped(self.scores(hidden))

    def scores(self, hidden: Array) -> Array:
        return self.backend.dot(self.rows, self._normed(hidden))

    def capped(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise ModelError("the model produced non-finite logits: its weights overflow")
        return self.cap * np.tanh(logits / self.cap) if self.cap else logits

    def _normed(self, hidden: Array) -> Array:
        return self.backend.norm(hidden, self.norm, self.eps) if self.norm else hidden


class HostHead(Head):
    """A sparse token reads the high 4 bits of the head, and the low 4 only for its likeliest
    successors. For the others, the sketch stands in for them."""

    def __init__(self, backend: Backend, config: ModelConfig, weights: OuterWeights) -> None:
        super().__init__(backend, config, weights)
        self._sketch = sketch = weights.sketch
        if sketch:
            self._high, self._low = map(backend.load_rows, weights.head.planes())
            self._first = backend.load_rows(sketch.first)
            self._second = backend.load_site(Site.of(sketch.second))

    def logits(self, hidden: np.ndarray, sparse: np.ndarray | None = None) -> np.ndarray:
        if sparse is None or not (self._sketch and sparse.any()):
            return super().logits(hidden)
        if not sparse.all():
            exact, rough = self.logits(hidden[~sparse]), self.logits(hidden[sparse], sparse[sparse])
            logits = np.empty((len(hidden), exact.shape[1]), np.float32)
            logits[~sparse], logits[sparse] = exact, rough
            return logits
        ops, x, place = self.backend, self._normed(hidden), -self._sketch.rescored
        high = ops.dot(self._high, x)
        logits = ops.project(self._second, ops.dot(self._first, x), Cutoff(0), sparse)
        logits += high
        likeliest = logits >= np.partition(logits, place)[:, place, None]
        low, places = ops.dot(self._low, x, likeliest), np.flatnonzero(likeliest)
        logits.put(places, high.take(places) + low.take(places))  # far faster than a mask
        return self.capped(logits)
