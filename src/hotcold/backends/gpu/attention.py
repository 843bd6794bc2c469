"""Attention over one pool of slots that all sequences share.

A mask shows each token its own sequence's slots. So a whole batch is one product, and no address
changes from step to step, which lets a graph replay it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hotcold.layer_spec import AttentionSpec

_LARGEST_HALF = 65504
# Not cuDNN, which plans anew for each shape. On a GPU, masks go to the efficient kernel.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class View:
    """One step's tokens and the slots in use, each as (sequence, position), both int32."""

    def __init__(self, tokens: Tensor, slots: Tensor, targets: Tensor) -> None:
        self._tokens, self._slots, self.extent = tokens, slots, len(slots)
        self.targets = targets.long()  # the slot that each token fills
        self._masks: dict[int, Tensor] = {}
        self._rotations: dict[tuple[float, ...], tuple[Tensor, Tensor]] = {}

    def mask(self, window: int) -> Tensor:
        """(tokens, extent) float16: 0 for a slot that the token sees, and -inf for the others."""
        if window not in self._masks:
            sequence, position = self._tokens[:, :1], self._tokens[:, 1:]
            unseen = (self._slots[:, 0] != sequence) | (self._slots[:, 1] > position)
            if window:
                unseen |= self._slots[:, 1] <= position - window
            mask = torch.zeros_like(unseen, dtype=torch.float16)
            self._masks[window] = mask.masked_fill_(unseen, -torch.inf)
        return self._masks[window]

    def rotation(self, key: tuple[float, ...], frequencies: Tensor) -> tuple[Tensor, Tensor]:
        """What RoPE multiplies a head by, and the head with its halves swapped.

        `key` is the host's copy of the frequencies. Layers that have the same ones share the work.
        """
        if key not in self._rotations:
            angles = (self._tokens[:, 1:].float() * frequencies)[:, None]
            cos, sin = angles.cos(), angles.sin()
            self._rotations[key] = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
        return self._rotations[key]


class Pool(NamedTuple):
    """What one layer's attention keeps on the GPU."""

    cells: Tensor  # (2 * kv_heads, slots, head size) float16: keys, then values
    frequencies: Tensor


class LayerCache(NamedTuple):
    pool: Pool
    view: View


def attend(spec: AttentionSpec, qkv: Tensor, cache: LayerCache, out: Tensor) -> None:
    (pool, frequencies), view = cache
    tokens, kv_heads, size, cap = len(qkv), spec.kv_heads, spec.head_dim, spec.cap
    heads = qkv.view(tokens, -1, size)
    cos, sin = view.rotation(spec.frequencies, frequencies)
    rotated = heads[:, :-kv_heads]
    rotated = (rotated * cos).addcmul_(rotated.roll(size // 2, 2), sin)
    heads = torch.cat([rotated, heads[:, -kv_heads:]], 1).clamp_(-_LARGEST_HALF, _LARGEST_HALF)
    heads = heads.half()
    # A NaN in the pool would reach every sequence. Its own still gets it, through the query.
    new = heads[:, -2 * kv_heads :].nan_to_num()
    pool.index_copy_(1, view.targets, new.transpose(0, 1))

    queries = heads[:, : -2 * kv_heads].view(tokens, kv_heads, -1, size).permute(1, 2, 0, 3)
    keys, values = pool[:kv_heads, None, : view.extent], pool[kv_heads:, None, : view.extent]
    mixed, mask = out.view(tokens, kv_heads, -1, size).permute(1, 2, 0, 3), view.mask(spec.window)
    if cap:  # the fused kernels have none
        for head in range(kv_heads):
            scores = queries[head].float() @ keys[head, 0].float().T
            scores = scores.mul_(size**-0.5 / cap).tanh_().mul_(cap).add_(mask).softmax(2)
            mixed[head] = scores @ values[head, 0].float()
            del scores
        return
    # One call for each query of a group. If the group shared its keys through a head stride of 0,
    # the efficient kernel would give a lone query after a multiple of 64 the first token's mask.
    with sdpa_kernel(_KERNELS):
        for member in range(queries.shape[1]):
            mixed[:, member] = scaled_dot_product_attention(
                queries[None, :, member], keys[None, :, 0], values[None, :, 0], mask[None, None]
            )[0]
