"""Launches attention over the positions that an index picks."""

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu import padded_size, tiles_of
from hotcold.backends.gpu.attention import LayerCache, attend, rope_table
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.kernels import index as kernels
from hotcold.parts.attention import AttentionSpec


class GpuIndexed:
    def __init__(self, arena: Arena, spec: AttentionSpec, key_norm: np.ndarray, eps: float) -> None:
        assert spec.index
        self._device, self._spec, self._index, self._eps = arena.device, spec, spec.index, eps
        self._key_norm = arena.load(key_norm)
        back = rope_table(spec.kv.rope, np.array([spec.index.group - 1]))[0, :-1]
        back[spec.head_dim // 2 :] *= -1  # the sines
        self._back = arena.load(back)

    def attend(self, qkv: Tensor, index: Tensor, cache: LayerCache, out: Tensor) -> None:
        for rows, own in cache.pieces():
            attend(
                self._device,
                self._spec,
                qkv[rows],
                own,
                None,
                out[rows],
                self._pick(index[rows], own),
            )

    def _pick(self, index: Tensor, cache: LayerCache) -> Tensor:
        """Caches the tokens' keys. Returns the numbers of each one's best groups, in any order. It
        fills up with groups that are not complete."""
        device, spec, own, tokens = self._device, self._spec, self._index, len(index)
        planes, block = cache.pool[2 * spec.kv_heads :], padded_size(own.head_dim)
        common = (
            index,
            index.stride(0),
            cache.rope,
            cache.table,
            planes,
            planes.shape[1],
            cache.order,
        )
        constants = {"HEADS": own.heads, "DIM": own.head_dim, "SIZE": spec.head_dim}
        constants |= {"PAIRS": spec.rotating_pairs, "GROUP": own.group, "BLOCK": block}
        device.launch(
            kernels.store_keys, (tokens,), *common, self._key_norm, self._back, self._eps,
            **constants,
        )  # fmt: skip
        groups = tiles_of(len(cache.slots), own.group)
        picks, keys = min(groups, own.budget // own.group), max(1, 4 * device.tiles.vector // block)
        ranks = device.empty((tokens, groups), torch.int64)
        device.launch(
            kernels.rank_groups, (tiles_of(groups, keys), tokens), *common, ranks, groups, picks,
            **constants, KEYS=keys,
        )  # fmt: skip
        return ranks.topk(picks, sorted=False).indices
