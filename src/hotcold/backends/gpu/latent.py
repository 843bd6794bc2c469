"""Launches latent attention. No head's keys or values are ever written out."""

import torch
from torch import Tensor

from hotcold.backends.gpu import padded_size, tiles_of
from hotcold.backends.gpu.attention import LayerCache, combine
from hotcold.backends.gpu.kernels import latent
from hotcold.backends.gpu.matrices import Matrix
from hotcold.backends.gpu.products import Products
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.rows.q8_row import Q8Row


class GpuLatent:
    def __init__(
        self,
        products: Products,
        counters: Tensor,
        spec: LatentAttentionSpec,
        keys: Matrix,
        values: Matrix,
    ) -> None:
        self._device, self._counting = products.device, (counters, products.live)
        self._spec, self._keys, self._values = spec, keys, values
        self._sizes = {"HEADS": spec.heads, "RANK": spec.rank, "ROTARY": spec.rotary_dim}
        self._sizes["BLOCK"] = padded_size(spec.rank)

    def attend(self, queries: Tensor, latents: Tensor, cache: LayerCache, out: Tensor) -> None:
        for rows, own in cache.pieces():
            mixed = self._mix(self._absorb(queries[rows], latents[rows], own), own)
            self._by_head(self._values, mixed, out[rows], absorbs=False)
            del mixed  # before the next piece takes memory

    def _absorb(self, queries: Tensor, latents: Tensor, cache: LayerCache) -> Tensor:
        """Caches the latents. Returns the queries as they meet those."""
        device, spec = self._device, self._spec
        absorbed = device.empty((len(queries), spec.heads * spec.cached), torch.float16)
        device.launch(
            latent.store_latents, (len(queries),),
            queries, queries.stride(0), latents, latents.stride(0), cache.rope, cache.table,
            cache.pool, absorbed, **self._sizes, STILL=spec.still_dim,
            ALL_HEADS=padded_size(spec.heads), HALF=padded_size(spec.rotary_dim // 2), num_warps=8,
        )  # fmt: skip
        self._by_head(self._keys, queries, absorbed, absorbs=True)
        return absorbed

    def _mix(self, absorbed: Tensor, cache: LayerCache) -> Tensor:
        """Each head's weighted mean of the latents."""
        device, spec, tokens, extent = self._device, self._spec, len(absorbed), len(cache.slots)
        (most, cells), block = device.tiles.scores, self._sizes["BLOCK"]
        tile, keys = most if block <= 128 else 16, max(16, cells // max(block // 2, 32))
        groups = tiles_of(tokens * spec.heads, tile)
        splits = device.parts(groups, tokens, tiles_of(extent, keys))
        partial = device.empty((tokens, spec.heads, splits, spec.rank + 2))
        device.launch(
            latent.attend_latents, (splits, groups),
            absorbed, cache.table, cache.pool, cache.slots, partial, tokens, extent, splits,
            spec.head_dim**-0.5, **self._sizes, QUERIES=tile, KEYS=keys, num_warps=8,
        )  # fmt: skip
        mixed = device.empty((tokens, spec.heads * spec.rank))
        combine(device, partial, None, mixed)
        return mixed

    def _by_head(self, matrix: Matrix, x: Tensor, out: Tensor, absorbs: bool) -> None:
        device, spec, layout = self._device, self._spec, matrix.layout
        rows, batch, span = (
            layout.count // spec.heads,
            device.tiles.batch(1),
            device.tiles.matmul[1],
        )
        grid = spec.heads, tiles_of(spec.rank if absorbs else rows, span), tiles_of(len(x), batch)
        device.launch(
            latent.by_head, grid,
            x, x.stride(0), x.shape[1] // spec.heads, matrix.data, out, out.shape[1] // spec.heads,
            *self._counting, len(x), HEADS=spec.heads, ROWS=rows, RANK=spec.rank,
            ROW_BYTES=layout.row_bytes, BYTES=layout.kind is Q8Row, ABSORBS=absorbs, TOKENS=batch,
            SPAN=span,
        )  # fmt: skip
