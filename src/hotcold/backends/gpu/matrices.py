"""A matrix on a GPU, or on its way there."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu import DeviceError
from hotcold.backends.gpu.device import Arena, Device
from hotcold.backends.gpu.layout import Layout
from hotcold.backends.gpu.subsets import Chosen, Piece
from hotcold.parts.common.weights import Site
from hotcold.rows.base import GROUP, Rows

GATHERERS = 4  # threads: one gathers at a third of a bus's speed or less
_SHARED_FROM = 1 << 20  # bytes in a piece


class Matrix(NamedTuple):
    """Views of one block, as its `Layout` says."""

    layout: Layout
    by_row: Tensor  # float32: any scales, and then a site's order, centre and norms
    by_column: Tensor  # float32: any scales, and then a site's bias
    data: Tensor
    on_host: Chosen | None = None  # rows that are streamed, in place of `data`

    @classmethod
    def within(cls, block: Tensor, layout: Layout) -> "Matrix":
        columns, planes = layout.offsets
        # Each view runs on to the block's end, so that it is never empty.
        floats = block.view(torch.float32)
        return cls(layout, floats, floats[min(columns // 4, len(floats) - 1) :], block[planes:])

    @property
    def constants(self) -> dict[str, Any]:
        return {"PAIRS": self.layout.padded // 2, "FORMAT": self.layout.kind.gpu_kernel}

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.layout.ends, self.layout.length, self.layout.row_bytes


def write_vectors(
    room: np.ndarray, layout: Layout, rows: Rows, which: np.ndarray | slice, site: Site | None
) -> None:
    """What precedes the planes in a matrix's block. Kernels ignore the bytes that it leaves."""
    floats, (by_row, by_column), padded = room.view(np.float32), layout.vectors, layout.padded
    of_rows = floats[: by_row * layout.count].reshape(by_row, layout.count)
    of_columns = floats[layout.offsets[0] // 4 :][: by_column * padded].reshape(-1, padded)
    if rows.row_scales is not None:
        of_rows[0] = rows.row_scales[which]
    if rows.column_scales is not None:
        of_columns[0] = rows.column_scales
    if site:
        of_rows[1].view(np.int32)[:] = site.order
        of_rows[2], of_rows[3], of_columns[1, : layout.length] = site.centre, site.norms, site.bias


class Streamer:
    """Weights cross through two pinned buffers. The host fills one while the other is copied."""

    def __init__(self, arena: Arena, size: int) -> None:
        self.device: Device = arena.device
        self._slab = arena.empty([size], torch.uint8)
        self._buffers = [self.device.pinned([size], torch.uint8) for _ in range(2)]
        self._fences: list[Any] = [None, None]  # each buffer is free once its own has passed
        self._threads = ThreadPoolExecutor(GATHERERS, "gather")

    def load(self, block: Tensor, rows: Chosen, site: Site | None, planes: bool = True) -> None:
        """Fills a matrix's block, or only its vectors."""
        layout = rows.layout(site is not None)
        vectors = np.zeros(layout.offsets[1], np.uint8)
        write_vectors(vectors, layout, rows.rows, rows.which, site)
        self._send([(vectors.reshape(-1, 4), slice(None))], block)
        if planes:
            self._send(rows.planes(), block[vectors.size :])

    def slabs(self, matrix: Matrix) -> Iterator[tuple[int, Matrix]]:
        """A matrix's rows, as many at a time as fit, each with the number of its first row."""
        if (rows := matrix.on_host) is None:
            yield 0, matrix
            return
        widest = GROUP * int(rows.rows.row_bytes()[rows.which].max())
        step = max(1, len(self._slab) // widest) * GROUP
        for first in range(0, rows.count, step):
            part = rows.part(slice(first, first + step))
            self._send(part.planes(), self._slab)
            yield first, matrix._replace(layout=part.layout(), data=self._slab)

    def _send(self, pieces: Sequence[Piece], target: Tensor) -> None:
        if self.device.decoding:
            raise DeviceError("a weight crossed the bus in decode")
        sent = filled = 0
        for array, which in pieces:
            source, size = (array[which] if isinstance(which, slice) else which), array.shape[1]
            while len(source):
                if filled + size > len(self._slab):
                    sent, filled = sent + self._flush(target[sent:], filled), 0
                if not filled and self._fences[0] is not None:
                    self.device.wait_for(self._fences[0])
                count = min(len(source), (len(self._slab) - filled) // size)
                room = self._buffers[0][1][filled : filled + count * size].reshape(count, size)
                self._gather(array, source[:count], room)
                source, filled = source[count:], filled + room.size
        if filled:
            self._flush(target[sent:], filled)

    def _gather(self, array: np.ndarray, source: np.ndarray, room: np.ndarray) -> None:
        """`source` is the rows themselves, or their numbers in `array`."""

        def copy(part: np.ndarray, out: np.ndarray) -> None:
            if part.ndim == 2:
                np.copyto(out, part)
            else:
                np.take(array, part, axis=0, out=out, mode="clip")  # the others use a buffer

        if room.size < _SHARED_FROM:
            copy(source, room)
        else:
            list(self._threads.map(copy, *(np.array_split(a, GATHERERS) for a in (source, room))))

    def _flush(self, target: Tensor, size: int) -> int:
        target[:size].copy_(self._buffers[0][0][:size], non_blocking=True)
        self._fences[0] = self.device.fence()
        self._buffers.reverse()
        self._fences.reverse()
        self.device.uploaded += size
        return size
