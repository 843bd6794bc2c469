"""From the last hidden state to logits."""

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.parts.common.operators import Array, Backend, load_norm
from hotcold.parts.common.weights import Cutoff, OuterWeights, Site

# The greatest logits that a shortlist is trusted to hold, and the fewest tokens that it has. The
# errors of its estimates would have to span hundreds of ranks for one of the former to be left out.
SHORTLIST, _LEAST_LISTED = 128, 512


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
        _require_finite(logits)
        return self.cap * np.tanh(logits / self.cap) if self.cap else logits

    def _normed(self, hidden: Array) -> Array:
        return self.backend.norm(hidden, self.norm, self.eps) if self.norm else hidden


class HostHead(Head):
    """Can also find the greatest logits without reading the whole head."""

    def __init__(self, backend: Backend, config: ModelConfig, weights: OuterWeights) -> None:
        super().__init__(backend, config, weights)
        self._sketch = sketch = weights.sketch
        if sketch:
            high_bits, _ = weights.head.planes()
            self._high = backend.load_rows(high_bits)
            self._first = backend.load_rows(sketch.first)
            self._second = backend.load_site(Site.of(sketch.second))

    def shortlist(self, hidden: np.ndarray) -> np.ndarray:
        """As `logits`, bit for bit, but unlikely tokens may have -inf.

        The head's high 4 bits estimate every logit, with the sketch in place of the low 4. The
        estimates only choose the tokens whose rows are then read whole, and are never returned.
        """
        if not self._sketch or self._sketch.rescored < _LEAST_LISTED:
            return self.logits(hidden)
        ops, x, every_token = self.backend, self._normed(hidden), np.ones(len(hidden), bool)
        estimates = ops.project(self._second, ops.dot(self._first, x), Cutoff(0), every_token)
        estimates += ops.dot(self._high, x)
        _require_finite(estimates)
        place = -self._sketch.rescored
        likeliest = estimates >= np.partition(estimates, place)[:, place, None]
        places = np.flatnonzero(likeliest)  # far faster to index with than a mask
        logits: np.ndarray = np.full_like(estimates, -np.inf)
        logits.put(places, self.capped(ops.dot(self.rows, x, likeliest).take(places)))
        return logits


def _require_finite(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise ModelError("the model produced non-finite logits: its weights overflow")
