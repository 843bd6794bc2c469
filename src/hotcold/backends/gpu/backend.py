"""The operations on a GPU. Multipliers stay floats here, where the CPU rounds them to int8."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hotcold.backends.gpu.attention import LayerCache, Pool, attend
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.products import GpuRows, GpuSite, Products, load_planes
from hotcold.backends.protocol import Handle
from hotcold.formats.rows import Rows
from hotcold.formats.weights import Cutoff, Norm, Site
from hotcold.layer_spec import RECTIFIERS, AttentionSpec

_COPIED = 32  # slots at a time, to stay inside the scratch


class GpuBackend:
    """One for each layer, which counts its work in `counters`, on the device.

    Without an arena it keeps no rows: each product streams them through a bounded buffer.
    """

    weights_skipped = bytes_read = 0  # reading `counters` would make the host wait

    def __init__(self, products: Products, arena: Arena | None, counters: Tensor) -> None:
        self.products, self.device = products, products.device
        self.arena, self.counters = arena, counters

    @property
    def arrays(self) -> "GpuBackend":
        return self

    def streaming(self) -> "GpuBackend":
        return GpuBackend(self.products, None, self.counters)

    def load(self, array: np.ndarray) -> Tensor:
        return self.arena.load(array) if self.arena else self.device.upload(array)

    def empty(self, shape: Sequence[int]) -> Tensor:
        return self.device.empty(shape)

    def flags(self, count: int, value: bool) -> Tensor:
        return self.device.empty([count], torch.bool).fill_(value)

    def where(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        return torch.where(condition, chosen, other)

    def load_rows(self, rows: Rows) -> GpuRows:
        data = load_planes(self.arena, rows) if self.arena else None
        if rows.format == "rotated":
            return GpuRows(rows, data, self.load(rows.scales), self.load(rows.columns))
        unread = self.counters.view(torch.float32)  # kernels need some pointer
        return GpuRows(rows, data, unread, unread)

    def load_site(self, site: Site) -> GpuSite:
        vectors = site.order, site.centre, site.norms, site.bias
        return GpuSite(self.load_rows(site.rows), *map(self.load, vectors))

    def new_cache(self, spec: AttentionSpec, capacity: int) -> Pool:
        """One pool for all sequences."""
        assert self.arena
        cells = self.arena.zeros((2 * spec.kv_heads, capacity, spec.head_dim), torch.float16)
        return Pool(cells, self.load(spec.frequency_array))

    def copy_cache(
        self, source: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor], length: int
    ) -> None:
        """Each is a pool and a sequence's slots in it."""
        for first in range(0, length, _COPIED):
            part = slice(first, min(first + _COPIED, length))
            target[0].index_copy_(1, target[1][part], source[0].index_select(1, source[1][part]))

    def norm(self, x: Tensor, norm: Norm, eps: float) -> Tensor:
        parts: tuple[Handle, Handle] = norm  # as `load` made them
        if norm.bias is None:
            return functional.rms_norm(x, [x.shape[1]], parts[0], eps)
        return functional.layer_norm(x, [x.shape[1]], *parts, eps)

    def project(
        self, site: GpuSite, x: Tensor, cutoff: Cutoff, sparse: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        return self.products.project(site, x, cutoff, sparse, add_to, self.counters)

    def dot(
        self, rows: GpuRows, x: Tensor, selected: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return self.products.dot(rows, x, selected, bias, self.counters)

    def attend(
        self, spec: AttentionSpec, qkv: Tensor, cache: LayerCache, start: int, out: Tensor
    ) -> None:
        """For all the sequences of a step at once. Their positions are in the cache's view."""
        attend(spec, qkv, cache, out)

    def activate(
        self, gate: Tensor, up: Tensor | None, activation: str, threshold: float = 0
    ) -> Tensor:
        if activation in RECTIFIERS:
            values = gate * (gate > threshold) if threshold else gate.relu()
            if activation == "relu2":
                values.square_()
        elif activation == "silu":
            values = functional.silu(gate)
        else:
            values = functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh")
        return values if up is None else values.mul_(up.relu() if activation == "drelu" else up)
