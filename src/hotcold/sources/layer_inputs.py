"""Gemma 4's per-layer embeddings, folded into one table for each layer.

The model adds a row of a table to a normed projection of the token's embedding. Both depend on the
token alone, so their sum is computed once, while preparing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.weights import Norm
from hotcold.rows.plain import Plain
from hotcold.sources.flat import LayerInputWeights, ModelConfig

Tokens = slice | np.ndarray


@dataclass(frozen=True, eq=False)
class FoldedTable:
    """Stands for a float32 (vocabulary, size) matrix, and computes the rows that are asked for."""

    config: ModelConfig
    own: Callable[[Tokens], np.ndarray]  # gives this layer's part of the stored table
    embedding: np.ndarray  # (vocabulary, width), in any float type
    projection: np.ndarray  # (size, width): this layer's part
    norm: np.ndarray  # (size,)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.norm)

    def __len__(self) -> int:
        return len(self.embedding)

    def __getitem__(self, tokens: Tokens) -> np.ndarray:
        # The embedding's scale, the root of the width, cancels the projection's.
        x = self.embedding[tokens].astype(np.float32) @ self.projection.T
        x *= self.norm / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + self.config.norm_eps)
        x += self.own(tokens).astype(np.float32) * len(self.norm) ** 0.5
        if not np.isfinite(x).all():
            raise ModelError("the per-layer embeddings hold NaN or infinity")
        return np.asarray(x * 0.5**0.5)


def layer_input(
    table: FoldedTable, gate: np.ndarray, projection: np.ndarray, norm: Norm
) -> LayerInputWeights:
    return LayerInputWeights(Plain(cast(np.ndarray, table)), Plain(gate), Plain(projection), norm)
