"""From the last hidden state to logits."""

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.parts.common.operators import Array, Backend, load_norm
from hotcold.parts.common.weights import Cutoff, OuterWeights, Site

NOT_FINITE = "the model produced non-finite logits: its weights overflow"


class Head:
    def __init__(self, backend: Backend, config: ModelConfig, weights: OuterWeights) -> None:
        self.backend, self.eps = backend, config.norm_eps
        self.norm = weights.final_norm and load_norm(backend, weights.final_norm)
        self.rows, self.cap = backend.load_rows(weights.head), config.logit_cap
        self._directions = None
        if directions := weights.directions:
            sites = (backend.load_site(Site.of(rows)) for rows in directions[1:])
            self._directions = backend.load_rows(directions.amounts), *sites

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return self.capped(self.scores(hidden))

    def scores(self, hidden: Array) -> Array:
        ops = self.backend
        x = ops.norm(hidden, self.norm, self.eps) if self.norm else hidden
        if not self._directions:
            return ops.dot(self.rows, x)
        # The quantized rows meet only what is left of x without its main directions.
        amounts, vectors, logits = self._directions
        along, dense = ops.dot(amounts, x), ops.flags(len(x), False)
        rest = x - ops.project(vectors, along, Cutoff(0), dense)
        return ops.project(logits, along, Cutoff(0), dense, ops.dot(self.rows, rest))

    def capped(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise ModelError(NOT_FINITE)
        return self.cap * np.tanh(logits / self.cap) if self.cap else logits
