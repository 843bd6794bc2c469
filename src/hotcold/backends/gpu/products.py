"""`dot` and `axpy` in two ways: kernels on a few tokens' own rows, or dense products for many."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotcold.backends.gpu import PARTIAL_SUMS, kernels
from hotcold.backends.gpu.device import Arena, Device
from hotcold.backends.gpu.subsets import slab
from hotcold.formats.rows import GROUP, Rows
from hotcold.formats.weights import Cutoff

SPARSE_TOKENS = 8  # unpacking moves about nine times the bytes that one token reads
_LEVEL = 16  # what `unpack` divides rotated levels by


@dataclass(frozen=True, eq=False)
class GpuRows:
    stored: Rows
    data: Tensor | None  # None for rows that stay on the host, and are streamed
    scales: Tensor
    columns: Tensor

    @property
    def rotated(self) -> bool:
        return self.stored.format == "rotated"

    @property
    def pairs(self) -> int:
        size: int = self.stored.data.shape[1]
        return {"f16": size // 4, "q4_0": size // 18 * 16}.get(self.stored.format, size)

    @property
    def layout(self) -> dict[str, int]:
        return {"PAIRS": self.pairs, "FORMAT": kernels.FORMATS[self.stored.format]}

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        stored = self.stored
        return (
            stored.count,
            stored.wide,
            stored.six,
            stored.five,
            stored.length,
            stored.data.shape[1],
        )


@dataclass(frozen=True, eq=False)
class GpuSite:
    rows: GpuRows
    order: Tensor
    centre: Tensor
    norms: Tensor
    bias: Tensor


class Products:
    """`counters` is int64: the weights skipped, and the bytes read."""

    def __init__(self, device: Device, stream: Arena, unpacked: Arena) -> None:
        self.device, self._stream, self._unpacked = device, stream, unpacked

    def dot(
        self,
        rows: GpuRows,
        x: Tensor,
        selected: Tensor | None,
        bias: Tensor | None,
        counters: Tensor,
    ) -> Tensor:
        device, tokens, count, length = self.device, len(x), rows.stored.count, rows.stored.length
        x, out = x.contiguous(), device.empty((tokens, count))
        if rows.rotated:
            plain, x = x, device.empty((tokens, 2 * rows.pairs))
            grid = _tiles(length, 256), tokens
            device.launch(kernels.rotate, grid, plain, rows.columns, x, length, 2 * rows.pairs)
        if selected is None:
            counters[1:2] += tokens * rows.stored.nbytes
        if tokens > SPARSE_TOKENS or rows.data is None:
            halves, peaks = _halves(x)
            for span, weights in self._slabs(rows):
                out[:, span] = halves @ weights[:, : x.shape[1]].T
            out *= peaks
            if rows.rotated:
                out *= rows.scales * _LEVEL
            if bias is not None:
                out += bias
            if selected is not None:
                _count(counters, rows, ~selected, selected)
                out.masked_fill_(~selected, 0)
            return out

        listed, totals = device.empty(out.shape, torch.int32), device.empty([tokens], torch.int32)
        if selected is not None:
            out.zero_()
            lists = selected.contiguous().view(torch.uint8), listed, totals, counters
            self._list(kernels.list_flagged, tokens, *lists, *rows.sizes)
        height, width = device.tiles.dot
        device.launch(
            kernels.dot, (_tiles(count, height), tokens),
            rows.data, rows.scales, out if bias is None else bias, x, listed, totals, out,
            *rows.sizes[:4], WIDTH=x.shape[1], **rows.layout, BIASED=bias is not None,
            LISTED=selected is not None, ROWS=height, SPAN=width,
        )  # fmt: skip
        return out

    def project(
        self,
        site: GpuSite,
        x: Tensor,
        cutoff: Cutoff,
        sparse: Tensor,
        add_to: Tensor | None,
        counters: Tensor,
    ) -> Tensor:
        rows, tokens, length = site.rows, len(x), site.rows.stored.length
        dense = tokens > SPARSE_TOKENS or rows.data is None
        partial = (self._matmul if dense else self._axpy)(
            site, x, cutoff.threshold, int(cutoff.limit * rows.stored.count), sparse, counters
        )
        out = self.device.empty((tokens, length)) if add_to is None else add_to
        self.device.launch(
            kernels.finish, (_tiles(length, 256), tokens),
            partial, rows.columns, site.bias, out, partial.shape[1], length, 2 * rows.pairs,
            int(add_to is not None), ROTATE=rows.rotated,
        )  # fmt: skip
        return out

    def _axpy(
        self,
        site: GpuSite,
        x: Tensor,
        threshold: float,
        most: int,
        sparse: Tensor,
        counters: Tensor,
    ) -> Tensor:
        """(tokens, parts, padded length)."""
        device, rows, tokens = self.device, site.rows, len(x)
        listed, multipliers = device.empty(x.shape, torch.int32), device.empty(x.shape)
        totals = device.empty([tokens], torch.int32)
        self._list(
            kernels.list_inputs, tokens,
            x.contiguous(), site.order, site.centre, site.norms, rows.scales,
            sparse.view(torch.uint8), listed, multipliers, totals, counters,
            *rows.sizes, float(threshold), most, SCALED=rows.rotated,
        )  # fmt: skip
        height, width = device.tiles.axpy
        columns = _tiles(rows.pairs, width)
        wanted = _tiles(device.tiles.programs, columns * tokens)
        parts = min(wanted, PARTIAL_SUMS // tokens, _tiles(rows.stored.count, height))
        partial = device.empty((tokens, parts, 2 * rows.pairs))
        device.launch(
            kernels.axpy, (columns, parts, tokens),
            rows.data, listed, multipliers, totals, partial, *rows.sizes[:4], parts,
            **rows.layout, ROWS=height, SPAN=width,
        )  # fmt: skip
        return partial

    def _matmul(
        self,
        site: GpuSite,
        x: Tensor,
        threshold: float,
        most: int,
        sparse: Tensor,
        counters: Tensor,
    ) -> Tensor:
        """(tokens, 1, padded length)."""
        rows = site.rows
        x = x.index_select(1, site.order).sub_(site.centre)
        small = x.abs().mul_(site.norms) < threshold
        small &= (sparse & (count_set(small, 1) <= most))[:, None]
        _count(counters, rows, small, x.masked_fill_(small, 0) != 0)
        x, peaks = _halves(x.mul_(rows.scales * _LEVEL) if rows.rotated else x)
        sums = self.device.empty((len(x), 2 * rows.pairs)).zero_()
        for span, weights in self._slabs(rows):
            sums += x[:, span] @ weights
        return sums.mul_(peaks)[:, None]

    def _slabs(self, rows: GpuRows) -> Iterator[tuple[slice, Tensor]]:
        """The rows in float16, as many at a time as the buffers hold. Each replaces the last."""
        stored, (height, width) = rows.stored, self.device.tiles.axpy
        step = self._unpacked.size // (4 * rows.pairs) // GROUP * GROUP
        for first in range(0, stored.count, step):
            span = slice(first, min(first + step, stored.count))
            data, held, start, size = rows.data, stored, first, span.stop - first
            if data is None:
                self._stream.used, held, start = 0, slab(stored, span), 0
                data = load_planes(self._stream, held)
            if stored.format == "f16":
                yield span, data.view(torch.float16).view(held.count, -1)[start : start + size]
                continue
            self._unpacked.used = 0
            weights = self._unpacked.empty((size, 2 * rows.pairs), torch.float16)
            self.device.launch(
                kernels.unpack, (_tiles(size, height), _tiles(rows.pairs, width)),
                data, weights, held.count, held.wide, held.six, held.five, start, start + size,
                **rows.layout, ROWS=height, SPAN=width,
            )  # fmt: skip
            yield span, weights

    def _list(self, kernel: Any, tokens: int, *args: object, **options: int) -> None:
        block = self.device.tiles.listing
        self.device.launch(kernel, (tokens,), *args, **options, BLOCK=block, num_warps=16)


def load_planes(arena: Arena, rows: Rows) -> Tensor:
    """One after another, as bytes."""
    planes, first = arena.empty([rows.nbytes], torch.uint8), 0
    for plane in (rows.data, rows.thin6, rows.thin5):
        arena.device.upload(plane.reshape(-1), planes[first : first + plane.size])
        first += plane.size
    return planes


def count_set(flags: Tensor, axis: int | None = None) -> Tensor:
    """In int64. A plain sum would first copy every flag to eight bytes, unseen by the emulator."""
    return flags.int().sum(axis, dtype=torch.int32).long()


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token in float16, in units of its largest value, so that none overflows."""
    peaks = x.abs().amax(1, keepdim=True).clamp_(min=1e-30)
    return (x / peaks).half(), peaks


def _count(counters: Tensor, rows: GpuRows, skipped: Tensor, read: Tensor) -> None:
    stored, first = rows.stored, 0
    counters[0:1] += count_set(skipped) * stored.length
    counters[1:2] += count_set(read) * stored.data.shape[1]
    for plane in (stored.data[stored.count :][: stored.wide], stored.thin6, stored.thin5):
        if len(plane):
            counters[1:2] += count_set(read[:, first : first + len(plane)]) * plane.shape[1]
        first += len(plane)
