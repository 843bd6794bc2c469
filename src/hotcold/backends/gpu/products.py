"""Launches the products with stored rows: sparse kernels for one token, tensor cores for more."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotcold.backends.gpu import tiles_of
from hotcold.backends.gpu.device import AXPY_REGISTERS, AXPY_THREADS, Arena
from hotcold.backends.gpu.kernels import dots, sums, vectors
from hotcold.backends.gpu.matrices import Matrix, Streamer
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Cutoff

_FEW_PICKS = 64  # up to so many in a step, few share an expert, and each reads its own rows


class Routed(NamedTuple):
    """Makes each pick an item, whose matrix is that of its expert."""

    picks: Tensor  # (tokens, picks) int32
    weights: Tensor
    slots: Tensor  # (experts,) int32: where each lies, or -1
    held: int  # the number of slots
    unit: int  # bytes from one slot to the next


class Products:
    """`counters` is int64: the weights skipped, and the bytes read."""

    def __init__(self, arena: Arena, slab_bytes: int, most_tokens: int) -> None:
        self.device, self.streamer = arena.device, Streamer(arena, slab_bytes)
        self.flags = [arena.empty([most_tokens], torch.bool).fill_(v) for v in (False, True)]
        # How many of a step's tokens are real. The others pad it to a size that has a graph.
        self.live = arena.empty([1], torch.int32).fill_(2**31 - 1)

    def dot(
        self,
        matrix: Matrix,
        x: Tensor,
        selected: Tensor | None,
        bias: Tensor | None,
        counters: Tensor,
        exact: bool = False,
    ) -> Tensor:
        """If `exact`, many tokens too keep their x in float32, and each reads the rows itself."""
        device, tokens, layout = self.device, len(x), matrix.layout
        x, out = x.contiguous(), device.empty((tokens, layout.count))
        alone = (tokens == 1 or exact) and not matrix.on_host
        if layout.rotated:
            plain, x = x, device.empty((tokens, layout.padded))
            device.launch(
                dots.rotate, (tiles_of(layout.length, 256), tokens),
                plain, matrix.by_column, x, layout.length, layout.padded, BY_WORD=alone,
            )  # fmt: skip
        flags = matrix.data if selected is None else selected.contiguous().view(torch.uint8)
        constants = matrix.constants | {"WIDTH": x.shape[1], "BIASED": bias is not None}
        constants["SELECTS"] = selects = selected is not None
        bias = matrix.by_row if bias is None else bias  # kernels need some pointer
        if alone:
            height, width = device.tiles.dot
            device.launch(
                dots.dot, (tiles_of(layout.count, height), tokens),
                matrix.data, matrix.by_row, bias, x, flags, out, counters, self.live,
                *matrix.sizes, **constants, ROWS=height, SPAN=width,
                num_warps=1 if layout.rotated else 4,  # a thread takes 16 of its pairs, or 4
            )  # fmt: skip
            return out

        halves, peaks = device.empty(x.shape, torch.float16), device.empty([tokens])
        device.launch(
            dots.halve, (tokens,), x, halves, peaks, x.shape[1], flags, counters, self.live,
            *matrix.sizes, SELECTS=selects, BLOCK=device.tiles.vector,
        )  # fmt: skip
        (height, width), batch = device.tiles.dot_many, device.tiles.batch(tokens)
        for first, slab in self.streamer.slabs(matrix):
            device.launch(
                dots.dot_many, (tiles_of(slab.layout.count, height), tiles_of(tokens, batch)),
                slab.data, matrix.by_row, bias, halves, peaks, flags, out, layout.count, first,
                tokens, *slab.layout.ends, **constants, TOKENS=batch, ROWS=height, SPAN=width,
            )  # fmt: skip
        return out

    def project(
        self,
        site: Matrix,
        x: Tensor,
        cutoff: Cutoff,
        sparse: Tensor,
        add_to: Tensor | None,
        counters: Tensor,
        ffn: NeuronSpec | None = None,
        routed: Routed | None = None,
    ) -> Tensor:
        """With `ffn`, x is what its first site gave, and is activated on the way. An expert's first
        site gives a row for each pick, and its second their weighted sum for each token."""
        tokens, layout, x = len(sparse), site.layout, x.contiguous()
        each = routed.picks.shape[1] if routed else 1
        items, unread = tokens * each, site.by_row  # kernels need some pointer
        picks, weights, slots, _, unit = routed or (self.live, unread, self.live, 0, 0)
        if tokens == 1 and cutoff.limit < 1 and not (ffn or routed or site.on_host):
            cutoff, sparse = cutoff._replace(limit=1), self._judge(site, x, cutoff, sparse)
        inputs = (
            x, x.shape[1], items // len(x), site.by_row, sparse.view(torch.uint8),
            float(cutoff.threshold), float(ffn.relu_threshold if ffn else 0),
            picks, weights, slots, each, unit, counters, self.live, *site.sizes,
        )  # fmt: skip
        constants = {
            "ROUTED": routed is not None,
            "ACTIVATION": vectors.ACTIVATIONS.index(ffn.activation if ffn else None),
            "GATED": bool(ffn and ffn.gated),
        }
        # A limit needs a count over all the inputs, which no program of `axpy` sees.
        few = items <= (_FEW_PICKS if routed else 1) and cutoff.limit >= 1
        if few and not site.on_host:
            partial = self._axpy(site, items, inputs, constants)
        else:
            most = int(cutoff.limit * layout.count)
            partial = self._matmul(site, tokens, items, inputs, constants, most, routed)
        joined = each if ffn else 1
        out = self.device.empty((items // joined, layout.length)) if add_to is None else add_to
        self.device.launch(
            sums.finish, (tiles_of(layout.length, 256), len(out)),
            partial, site.by_column, picks, weights, slots, unit, out, partial.shape[1], joined,
            layout.length, layout.padded, int(add_to is not None), ROUTED=routed is not None,
            WEIGHED=bool(routed and ffn), FORMAT=site.constants["FORMAT"],
        )  # fmt: skip
        return out

    def _judge(self, site: Matrix, x: Tensor, cutoff: Cutoff, sparse: Tensor) -> Tensor:
        """Whether a lone token may skip rows, where no norm has settled that, as after streams."""
        allowed, count = self.device.empty([1], torch.uint8), site.layout.count
        self.device.launch(
            sums.judge, (1,), x, site.by_row, sparse.view(torch.uint8), allowed,
            float(cutoff.threshold), count, int(cutoff.limit * count),
            BLOCK=2 * self.device.tiles.vector, num_warps=8,
        )  # fmt: skip
        return allowed

    def _axpy(
        self, site: Matrix, items: int, inputs: tuple[Any, ...], constants: dict[str, Any]
    ) -> Tensor:
        """(items, parts, padded length)."""
        height, width, lanes = self.device.tiles.axpy
        columns = tiles_of(site.layout.padded // 2, width)
        parts = self.device.parts(columns * items, items, tiles_of(site.layout.count, height))
        partial = self.device.empty((items, parts, site.layout.padded))
        self.device.launch(
            sums.axpy, (columns, parts, items), *inputs, site.data, partial, parts,
            **constants, **site.constants, ROWS=height, SPAN=width, LANES=lanes,
            BLOCK=max(height, AXPY_THREADS), maxnreg=AXPY_REGISTERS,
        )  # fmt: skip
        return partial

    def _matmul(
        self,
        site: Matrix,
        tokens: int,
        items: int,
        inputs: tuple[Any, ...],
        constants: dict[str, Any],
        most: int,
        routed: Routed | None,
    ) -> Tensor:
        """(items, parts, padded length)."""
        device, layout, block = self.device, site.layout, self.device.tiles.vector
        halves, peaks = device.empty((items, layout.count), torch.float16), device.empty([items])
        device.launch(
            sums.select, (items,), *inputs, halves, peaks, most,
            **constants, SCALED=layout.rotated, BLOCK=block,
        )  # fmt: skip
        (height, width), batch = device.tiles.matmul, device.tiles.batch(1 if routed else tokens)
        members, totals, unit = self.live, self.live, 0
        groups, columns = tiles_of(tokens, batch), tiles_of(layout.padded // 2, width)
        if routed:
            groups, unit = routed.held, routed.unit
            members, totals = (device.empty(s, torch.int32) for s in ((groups, tokens), [groups]))
            lists = routed.picks, routed.slots, members, totals
            device.launch(vectors.group, (groups,), *lists, items, tokens, BLOCK=block)
        parts = device.parts(columns * groups, items, tiles_of(layout.count, 4 * height))
        partial = device.empty((items, parts, layout.padded))
        for first, slab in self.streamer.slabs(site):
            device.launch(
                sums.matmul, (columns, parts, groups),
                halves[:, first:], layout.count, peaks, members, totals, unit,
                slab.data, *slab.layout.ends, partial, tokens, parts, int(first > 0),
                ROUTED=routed is not None, **site.constants, TOKENS=batch, ROWS=height, SPAN=width,
            )  # fmt: skip
        return partial
