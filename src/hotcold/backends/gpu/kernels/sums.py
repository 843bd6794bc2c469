"""A site's output: the sum of its rows, each times its input.

One token takes `axpy`, which selects rows as it goes. Many take `select` and then `matmul`. Either
leaves partial sums to `finish`. `by_row` holds the site's scales, order, centre and norms, and
`by_column` its columns' scales and its bias.

If `ROUTED`, each of a token's `each` picks is an item by itself. Its expert's arrays lie `unit`
bytes further on for each slot, and an expert that is not on the GPU has the slot -1. Otherwise an
item is a token. Tokens from the number at `live` on only pad the step, and are not counted.
"""

import triton
import triton.language as tl

from hotcold.backends.gpu.kernels.rows import (
    ENDS,
    MXFP4_T,
    ROTATED,
    add_counts,
    columns_of,
    hadamard,
    stored_bytes,
    tile,
)
from hotcold.backends.gpu.kernels.vectors import NONE, activated

_SIZES = [*ENDS, "count", "length", "row_bytes", "each", "share"]


@triton.jit
def _slot(picks, slots, item, ROUTED: tl.constexpr):
    slot = 0
    if ROUTED:
        slot = tl.load(slots + tl.load(picks + item)).to(tl.int64)
    return slot


@triton.jit
def _inputs(
    x, by_row, rows, count, threshold, rectifier, ACTIVATION: tl.constexpr, GATED: tl.constexpr
):
    """Centred inputs in the rows' order, and which of them are below the threshold. With an
    activation, x holds the gates and then any up projections."""
    inside = rows < count
    channels = tl.load(by_row.to(tl.pointer_type(tl.int32)) + count + rows, inside, 0)
    values = tl.load(x + channels, inside, 0)
    if ACTIVATION != NONE:
        up = tl.load(x + count + channels, inside & GATED, 1)
        values = activated(values, up, rectifier, ACTIVATION)
    values -= tl.load(by_row + 2 * count + rows, inside, 0)
    norms = tl.load(by_row + 3 * count + rows, inside, 0)
    return values, inside & (tl.abs(values) * norms < threshold)


@triton.jit(do_not_specialize=["count", "most"])
def judge(x, by_row, sparse, allowed, threshold, count, most, BLOCK: tl.constexpr):
    """One program, for one token. It sets `allowed` as `vectors.norm` would have."""
    first, skipped = 0, 0
    while first < count:
        _, small = _inputs(
            x, by_row, first + tl.arange(0, BLOCK), count, threshold, 0.0, NONE, False
        )
        skipped += tl.sum(small.to(tl.int32), 0)
        first += BLOCK
    tl.store(allowed, ((tl.load(sparse) != 0) & (skipped <= most)).to(tl.uint8))


@triton.jit
def _folded(products, LANES: tl.constexpr):
    """Adds up the rows that one thread holds."""
    DEPTH: tl.constexpr = products.shape[0] // LANES
    return tl.sum(tl.reshape(products, (DEPTH, LANES, products.shape[1])), 0)


@triton.jit(do_not_specialize=[*_SIZES, "parts"])
def axpy(
    x, stride, share, by_row, sparse, threshold, rectifier, picks, weights, slots, each, unit,
    counters, live, e8, e6, e5, e4, t5, t4, t3, count, length, row_bytes, data, partial, parts,
    ROUTED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    PAIRS: tl.constexpr, FORMAT: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of pairs, parts, items). A part sums every `parts`-th tile of rows. `share`
    items have the same row of x. The threads lie across `LANES` of a tile's rows."""
    part, item = tl.program_id(1), tl.program_id(2)
    slot = _slot(picks, slots, item, ROUTED)
    if slot < 0:
        return
    x, by_row, data = x + item // share * stride, by_row + slot * (unit // 4), data + slot * unit
    if ROUTED:
        threshold /= tl.load(weights + item)
    threshold = tl.where(tl.load(sparse + item // each) != 0, threshold, 0.0)
    first, start, ends = part * ROWS, tl.program_id(0) * SPAN, (e8, e6, e5, e4, t5, t4, t3, count)
    low_sums = tl.zeros((LANES, SPAN), tl.float32)
    high_sums = low_sums
    skipped, read = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    while first < count:
        # The multipliers of several tiles, so that each thread works out one.
        at, taken = tl.arange(0, BLOCK), 0
        rows = first + at // ROWS * (parts * ROWS) + at % ROWS
        values, small = _inputs(x, by_row, rows, count, threshold, rectifier, ACTIVATION, GATED)
        kept = ~((values == 0) | small)  # a NaN goes on, to end in an error
        if FORMAT == ROTATED:
            values *= tl.load(by_row + rows, rows < count, 0)
        values = tl.where(kept, values, 0.0)
        skipped += small.to(tl.int32)
        read += tl.where(kept, stored_bytes(rows, ends, row_bytes), 0)
        while (taken < BLOCK) & (first < count):
            some = tl.gather(values, taken + tl.arange(0, ROWS), 0)
            low, high = tile(data, first, some != 0, start, ends, PAIRS, FORMAT, SPAN)
            low_sums += _folded(low * some[:, None], LANES)
            high_sums += _folded(high * some[:, None], LANES)
            first, taken = first + parts * ROWS, taken + ROWS
    partial += (item * parts + part) * (2 * PAIRS)
    pairs = start + tl.arange(0, SPAN)
    left, right = columns_of(pairs, FORMAT)
    tl.store(partial + left, tl.sum(low_sums, 0), pairs < PAIRS)
    tl.store(partial + right, tl.sum(high_sums, 0), pairs < PAIRS)
    if (start == 0) & (item // each < tl.load(live)):
        add_counts(counters, tl.sum(skipped, 0), length, tl.sum(read, 0))


@triton.jit(do_not_specialize=[*_SIZES, "most"])
def select(
    x, stride, share, by_row, sparse, threshold, rectifier, picks, weights, slots, each, unit,
    counters, live, e8, e6, e5, e4, t5, t4, t3, count, length, row_bytes, halves, peaks, most,
    ROUTED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    SCALED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: items. Each row's multiplier in float16, in units of the largest, so that none
    overflows. An item that would skip more than `most` rows skips only zeros."""
    item = tl.program_id(0)
    slot = _slot(picks, slots, item, ROUTED)
    if slot < 0:
        return
    x, by_row = x + item // share * stride, by_row + slot * (unit // 4)
    if ROUTED:
        threshold /= tl.load(weights + item)
    first, skipped, peak = 0, 0, 1e-30
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        values, small = _inputs(x, by_row, rows, count, threshold, rectifier, ACTIVATION, GATED)
        values *= tl.load(by_row + rows, (rows < count) & SCALED, 1)
        skipped += tl.sum(small.to(tl.int32), 0)
        peak = tl.maximum(peak, tl.max(tl.abs(values), 0))
        first += BLOCK
    skips = (tl.load(sparse + item // each) != 0) & (skipped <= most)
    threshold = tl.where(skips, threshold, 0.0)
    first, read, ends = 0, 0, (e8, e6, e5, e4, t5, t4, t3, count)
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        values, small = _inputs(x, by_row, rows, count, threshold, rectifier, ACTIVATION, GATED)
        kept = ~((values == 0) | small)
        values *= tl.load(by_row + rows, kept & SCALED, 1) / peak
        values = tl.where(kept, values, 0.0).to(tl.float16)
        tl.store(halves + item * count + rows, values, rows < count)
        read += tl.sum(tl.where(kept, stored_bytes(rows, ends, row_bytes), 0), 0)
        first += BLOCK
    tl.store(peaks + item, peak)
    if item // each < tl.load(live):
        add_counts(counters, tl.where(skips, skipped, 0), length, read)


@triton.jit(do_not_specialize=[*ENDS, "tokens", "parts", "add"])
def matmul(
    halves, stride, peaks, members, totals, unit, data, e8, e6, e5, e4, t5, t4, t3, count,
    partial, tokens, parts, add,
    ROUTED: tl.constexpr, PAIRS: tl.constexpr, FORMAT: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of pairs, parts, tiles of tokens or slots). Rows are unpacked in registers,
    once for a tile of items, and those that none of them selected are not read."""
    part, slot = tl.program_id(1), tl.program_id(2)
    across, ends = tl.program_id(0) * SPAN, (e8, e6, e5, e4, t5, t4, t3, count)
    pairs = across + tl.arange(0, SPAN)
    if ROUTED:
        start, end, data = 0, tl.load(totals + slot), data + slot.to(tl.int64) * unit
    else:
        start = slot * TOKENS
        end = tl.minimum(start + TOKENS, tokens)
    while start < end:
        items = start + tl.arange(0, TOKENS)
        held = items < end
        if ROUTED:
            items = tl.load(members + slot * tokens + items, held, 0)
        low_sums = tl.zeros((TOKENS, SPAN), tl.float32)
        high_sums, first = low_sums, part * ROWS
        while first < count:
            rows = first + tl.arange(0, ROWS)
            mask = held[:, None] & (rows < count)[None, :]
            inputs = tl.load(halves + items[:, None] * stride + rows[None, :], mask, 0)
            live = tl.max((inputs != 0).to(tl.int32), 0) > 0
            low, high = tile(data, first, live, across, ends, PAIRS, FORMAT, SPAN)
            low_sums = tl.dot(inputs, low.to(tl.float16), low_sums)
            high_sums = tl.dot(inputs, high.to(tl.float16), high_sums)
            first += parts * ROWS
        left, right = columns_of(pairs[None, :], FORMAT)
        out = partial + (items[:, None] * parts + part) * (2 * PAIRS)
        mask, peak = held[:, None] & (pairs < PAIRS)[None, :], tl.load(peaks + items, held, 0)
        low_sums = low_sums * peak[:, None] + tl.load(out + left, mask & (add != 0), 0)
        tl.store(out + left, low_sums, mask)
        high_sums = high_sums * peak[:, None] + tl.load(out + right, mask & (add != 0), 0)
        tl.store(out + right, high_sums, mask)
        start += TOKENS


@triton.jit(do_not_specialize=["parts", "joined", "add"])
def finish(
    partial, by_column, picks, weights, slots, unit, out, parts, joined, length, padded, add,
    ROUTED: tl.constexpr, WEIGHED: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of 256, rows of `out`). Adds up the parts, undoes the rotation and adds the
    bias. A row of `out` is the sum of `joined` items."""
    item, start = tl.program_id(1) * joined, tl.program_id(0) * 256
    at = start + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    inside, end, total = at < length, item + joined, tl.zeros((16, 16), tl.float32)
    while item < end:
        slot = _slot(picks, slots, item, ROUTED)
        if slot >= 0:
            grid, first = tl.zeros((16, 16), tl.float32), 0
            while first < parts:
                part = first + tl.arange(0, 8)[:, None, None]
                mask = (part < parts) & (at < padded)[None, :, :]
                sums = tl.load(partial + (item * parts + part) * padded + at[None], mask, 0)
                grid += tl.sum(sums, 0)
                first += 8
            columns = by_column + slot * (unit // 4)
            if FORMAT == ROTATED:
                grid = hadamard(grid, padded - start)
            if FORMAT == ROTATED or FORMAT == MXFP4_T:
                grid *= tl.load(columns + at, inside, 0)
            grid += tl.load(columns + padded + at, inside, 0)
            if WEIGHED:
                grid *= tl.load(weights + item)
            total += grid
        item += 1
    out += tl.program_id(1) * length
    tl.store(out + at, total + tl.load(out + at, at < length * add, 0), inside)
