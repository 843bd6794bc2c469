"""Quirks that several families have, folded into weights so that the parts need no branch."""

from collections.abc import Sequence

import numpy as np

from hotcold.parts.attention import AttentionSpec
from hotcold.sources.stored import StoredLayer


def scale_scores(layer: StoredLayer, factor: float, leading: int | None = None) -> None:
    """Multiplies attention scores, or only what a head's leading dimensions add to them. Queries
    take all of it, because keys are cached as float16."""
    if factor == 1 or not (spec := layer.part(AttentionSpec)):
        return
    name = "query_norm" if spec.qk_norms else "qkv"  # a norm would undo a scale in the matrix
    factors = np.ones(spec.norms.get(name, spec.sites[0].outputs), np.float32)
    factors[: spec.queries].reshape(-1, spec.head_dim)[:, :leading] = factor
    layer.scale(name, factors)


def scale_index(layer: StoredLayer, factor: float) -> None:
    """Multiplies what the rotated dimensions add to an index's scores."""
    if (spec := layer.part(AttentionSpec)) and spec.index:
        factors = np.ones(spec.index.head_dim, np.float32)
        factors[: 2 * spec.rotating_pairs] = factor
        layer.scale("index.query_norm", factors)


def reorder_heads(layer: StoredLayer, order: np.ndarray) -> None:
    """Within each head of queries and of keys, which leaves their products as they were."""
    if not (spec := layer.part(AttentionSpec)):
        return
    for name, size in {"qkv": spec.sites[0].outputs, **spec.head_norms}.items():
        rows = np.arange(size)
        heads = rows[: spec.queries + spec.keys].reshape(-1, spec.head_dim)
        heads[:] = heads[:, order]
        layer.reorder(name, rows)


def ungrouped(groups: int, sizes: Sequence[int]) -> list[np.ndarray]:
    """The rows of each of several modules, in a matrix that has a share of every module in each of
    its groups. `sizes` are the whole modules'."""
    rows = np.arange(sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]) // groups, axis=1)]
