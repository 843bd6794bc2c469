"""A model's weights as plain arrays, the same for every family and backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotcold.formats.rows import Rows

# The shares of a layer's weights to skip for which every site stores a threshold.
SPARSITY_GRID = np.linspace(0, 0.9, 91)


class Cutoff(NamedTuple):
    """Which of a site's rows a token skips."""

    threshold: float
    limit: float = 1  # a token that would skip more than this share of the rows skips none


@dataclass(frozen=True, eq=False)
class Site:
    """A matrix with one row per input channel, and what decides which rows a token reads.

    The output is `bias + sum((x[order] - centre) * rows)`, over the rows for which
    `abs(x[order] - centre) * norms` reaches the threshold.
    """

    rows: Rows
    order: np.ndarray  # (rows,) int32: the input channel of each row
    centre: np.ndarray  # (rows,)
    norms: np.ndarray  # (rows,)
    bias: np.ndarray  # (outputs,), with the centre's product folded in
    thresholds: np.ndarray  # one for each share in SPARSITY_GRID

    @classmethod
    def unquantized(cls, weight: np.ndarray, bias: np.ndarray | None) -> "Site":
        """A checkpoint's (outputs, inputs) matrix as it is, skipping nothing."""
        outputs, inputs = weight.shape
        return cls(
            rows=Rows("plain", outputs, weight.T),
            order=np.arange(inputs, dtype=np.int32),
            centre=np.zeros(inputs, np.float32),
            norms=np.ones(inputs, np.float32),
            bias=np.zeros(outputs, np.float32) if bias is None else bias,
            thresholds=np.zeros(len(SPARSITY_GRID), np.float32),
        )


@dataclass(frozen=True, eq=False)
class LayerWeights:
    attention_norm: np.ndarray
    ffn_norm: np.ndarray
    sites: Mapping[str, Site]  # by the names in config.SITES

    def cutoff(self, site: str, sparsity: float) -> Cutoff:
        threshold = float(np.interp(sparsity, SPARSITY_GRID, self.sites[site].thresholds))
        if site not in ("qkv", "gate_up"):
            return Cutoff(threshold)
        # A few tokens, which others use as attention sinks, have one huge channel. The norm then
        # shrinks all the rest below the threshold, and skipping them would ruin later tokens too.
        return Cutoff(threshold, limit=1 - (1 - sparsity) / 5)


@dataclass(frozen=True, eq=False)
class OuterWeights:
    """What lies before and after the layers. Both matrices have one row per token."""

    embedding: Rows
    final_norm: np.ndarray
    head: Rows  # the embedding itself when they are tied
