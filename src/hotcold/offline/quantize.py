"""From the source's matrices to stored rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hotcold.checkpoint.reader import Checkpoint
from hotcold.config import SITES
from hotcold.errors import ModelError
from hotcold.formats.manifest import Recipe
from hotcold.formats.rows import GROUP, Rows, encode_f16, encode_rotated
from hotcold.formats.weights import LayerWeights, OuterWeights, Site
from hotcold.offline.profile import SiteProfile


def wide_rows(count: int, bits: float) -> int:
    """How many of `count` rows get 8 bits: whole groups, and one at least above 4 bits."""
    if bits in (4, 8):
        return count if bits == 8 else 0
    return min(count, GROUP * max(1, round(count * (bits - 4) / 4 / GROUP)))


def quantize_layer(
    source: LayerWeights,
    profiles: Mapping[str, SiteProfile],
    thresholds: Mapping[str, np.ndarray],
    recipe: Recipe,
) -> LayerWeights:
    sites = {}
    for name in SITES:
        original, profile = source.sites[name], profiles[name]
        matrix = original.rows.decode()
        # In order of importance, the 8-bit rows lead and a group's multipliers are of like size.
        order = np.argsort(-profile.importance, kind="stable").astype(np.int32)
        sites[name] = Site(
            rows=_encode(_reorder(matrix, order), recipe, recipe.bits),
            order=order,
            centre=profile.centre[order],
            norms=profile.norms[order],
            bias=original.bias + profile.centre @ matrix,
            thresholds=thresholds[name],
        )
    return replace(source, sites=sites)


def quantize_outer(checkpoint: Checkpoint, recipe: Recipe) -> OuterWeights:
    def encode(name: str, matrix: np.ndarray) -> Rows:
        if not np.isfinite(matrix).all():
            raise ModelError(f"the {name} of {checkpoint.source.name} holds NaN or infinity")
        return _encode(matrix, recipe, bits=8)

    outer = checkpoint.outer()
    embedding = encode("embedding", outer.embedding.data)
    head = embedding if checkpoint.config.tied_head else encode("head", outer.head.data)
    positions = outer.positions and encode_f16(outer.positions.decode())
    return OuterWeights(embedding, outer.final_norm, head, positions)


def _encode(matrix: np.ndarray, recipe: Recipe, bits: float) -> Rows:
    if recipe.weights == "f16":
        return encode_f16(matrix)
    return encode_rotated(matrix, wide_rows(len(matrix), bits))


def _reorder(matrix: np.ndarray, order: np.ndarray, step: int = 32) -> np.ndarray:
    """matrix[order] for a transposed view, in strips that stay in the cache."""
    out = np.empty(matrix.shape, np.float32)
    for first in range(0, matrix.shape[1], step):
        out[:, first : first + step] = matrix[:, first : first + step][order]
    return out
