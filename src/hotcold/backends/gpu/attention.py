"""Launches attention over the one pool of slots that all sequences share."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hotcold.backends.gpu import MOST_PARTS, PARTIAL_SUMS, padded_size, tiles_of
from hotcold.backends.gpu.device import Device
from hotcold.backends.gpu.kernels import attention
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import Rope


def rope_table(rope: Rope, positions: np.ndarray) -> np.ndarray:
    """(tokens, head size + 1): RoPE's cosines and sines, and what multiplies the scores."""
    angles = positions.astype(np.float32)[:, None] * np.array(rope.frequencies, np.float32)
    scale = (2 * len(rope.frequencies)) ** -0.5
    gains = (1 + rope.growth * np.log1p(positions // rope.growth_span)) * scale
    return np.column_stack([np.cos(angles), np.sin(angles), gains]).astype(np.float32)


class LayerCache(NamedTuple):
    """What one layer's attention needs in a step."""

    pool: Tensor  # (planes, slots, head size) float16: see `pool_planes`
    table: Tensor  # the step's tokens: see table.py
    slots: Tensor  # (extent, 2) int32: the sequence and position in each of the leading slots
    rope: Tensor  # the tokens' `rope_table`
    order: Tensor | None = None  # for an index: each sequence's slots, by position

    def pieces(self) -> Iterator[tuple[slice, "LayerCache"]]:
        """The step's tokens a few at a time, for attention that needs much memory for each."""
        for first in range(0, len(self.table), PARTIAL_SUMS):
            rows = slice(first, first + PARTIAL_SUMS)
            yield rows, self._replace(table=self.table[rows], rope=self.rope[rows])


def attend(
    device: Device,
    spec: AttentionSpec,
    qkv: Tensor,
    cache: LayerCache,
    sinks: Tensor | None,
    out: Tensor,
    picked: Tensor | None = None,
) -> None:
    """With an index, `picked` has the numbers of each token's groups."""
    tokens, size, heads = len(qkv), spec.head_dim, spec.heads // spec.kv_heads
    half, own = padded_size(size // 2), spec.kv_source is None
    common = qkv, qkv.stride(0), cache.rope, cache.table, cache.pool, cache.pool.shape[1]
    constants = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": size, "HALF": half}
    stores_first = own and (tokens > 1 or picked is not None)  # several may see each other
    if stores_first:
        device.launch(attention.store, (spec.kv_heads, tokens), *common, **constants)

    most, cells = device.tiles.scores
    keys, span = max(16, cells // max(half, 32)), spec.index.group if spec.index else 0
    if picked is None:
        tile = most if tokens * heads > 16 and half <= 64 else 16
        groups, extent = tiles_of(tokens * heads, tile), len(cache.slots)
    else:
        tile, groups, extent = 16, tokens * tiles_of(heads, 16), (picked.shape[1] + 1) * span
    lists = (cache.slots, cache.slots) if picked is None else (cache.order, picked)
    splits = device.parts(spec.kv_heads * groups, tokens, tiles_of(extent, keys))
    partial = device.empty((tokens, spec.heads, splits, size + 2))
    device.launch(
        attention.attend, (spec.kv_heads, splits, groups),
        *common, *lists, partial, tokens, extent, splits, spec.window or 2**31 - 1,
        float(spec.cap), **constants, CAPPED=spec.cap != 0, STORES=own and not stores_first,
        QUERIES=tile, KEYS=keys, SPAN=span, num_warps=4 if half <= 64 else 8,
    )  # fmt: skip
    combine(device, partial, sinks, out)


def combine(device: Device, partial: Tensor, sinks: Tensor | None, out: Tensor) -> None:
    """Joins the splits of `partial`, which is (tokens, heads, splits, a head's size + 2)."""
    (tokens, heads, splits), size = partial.shape[:3], partial.shape[3] - 2
    most_splits = 1 if splits == 1 else MOST_PARTS
    block = device.tiles.vector if splits == 1 else device.tiles.combine
    device.launch(
        attention.combine, (tiles_of(heads * size, block), tokens),
        partial, partial if sinks is None else sinks, out, splits, HEADS=heads, SIZE=size,
        SINKS=sinks is not None, SPLITS=most_splits, BLOCK=block,
    )  # fmt: skip
