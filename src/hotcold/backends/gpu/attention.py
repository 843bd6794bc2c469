"""Launches attention over the one pool of slots that all sequences share."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from hotcold.backends.gpu import MOST_PARTS, padded_size, tiles_of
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

    pool: Tensor  # (2 * kv_heads, slots, head size) float16: keys, then values
    table: Tensor  # the step's tokens: see table.py
    slots: Tensor  # (extent, 2) int32: the sequence and position in each of the leading slots
    rope: Tensor  # the tokens' `rope_table`


def attend(
    device: Device,
    spec: AttentionSpec,
    qkv: Tensor,
    cache: LayerCache,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    tokens, size, extent = len(qkv), spec.head_dim, len(cache.slots)
    half, own = padded_size(size // 2), spec.kv_source is None
    common = qkv, qkv.stride(0), cache.rope, cache.table, cache.pool, cache.pool.shape[1]
    constants = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": size, "HALF": half}
    if own and tokens > 1:  # they may see each other
        device.launch(attention.store, (spec.kv_heads, tokens), *common, **constants)

    most, cells = device.tiles.scores
    queries, keys = tokens * spec.heads // spec.kv_heads, max(16, cells // max(half, 32))
    tile = most if queries > 16 and half <= 64 else 16
    groups = tiles_of(queries, tile)
    splits = device.parts(spec.kv_heads * groups, tokens, tiles_of(extent, keys))
    partial = device.empty((tokens, spec.heads, splits, size + 2))
    device.launch(
        attention.attend, (spec.kv_heads, splits, groups),
        *common, cache.slots, partial, tokens, extent, splits, spec.window or 2**31 - 1,
        float(spec.cap), **constants, CAPPED=spec.cap != 0, STORES=own and tokens == 1,
        QUERIES=tile, KEYS=keys, num_warps=4 if half <= 64 else 8,
    )  # fmt: skip
    most_splits = 1 if splits == 1 else MOST_PARTS
    block = device.tiles.vector if splits == 1 else device.tiles.combine
    device.launch(
        attention.combine, (tiles_of(spec.heads * size, block), tokens),
        partial, partial if sinks is None else sinks, out, splits, HEADS=spec.heads, SIZE=size,
        SINKS=sinks is not None, SPLITS=most_splits, BLOCK=block,
    )  # fmt: skip
