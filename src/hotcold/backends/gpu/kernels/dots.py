"""Each selected row times a token's x. One token takes `dot`, and many `halve` and `dot_many`."""

import triton
import triton.language as tl

from hotcold.backends.gpu.kernels.rotated import load_by_word, place_by_word
from hotcold.backends.gpu.kernels.rows import (
    ENDS,
    ROTATED,
    add_counts,
    columns_of,
    hadamard,
    stored_bytes,
    tile,
)

_SIZES = [*ENDS, "count", "length", "row_bytes"]


@triton.jit
def rotate(x, columns, out, length, padded, BY_WORD: tl.constexpr):
    """Grid: (blocks of 256, tokens). x as rotated rows need it, `BY_WORD` for `dot`."""
    token, start = tl.program_id(1), tl.program_id(0) * 256
    at = start + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    grid = tl.load(x + token * length + at, at < length, 0) * tl.load(columns + at, at < length, 0)
    places = place_by_word(at, padded) if BY_WORD else at
    tl.store(out + token * padded + places, hadamard(grid, padded - start), at < padded)


@triton.jit
def _count(
    flags, counters, share, shares, ends, length, row_bytes, SELECTS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Takes every `shares`-th block of rows."""
    first, count, skipped, read = share * BLOCK, ends[7], 0, tl.zeros((BLOCK,), tl.int64)
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        kept = rows < count
        if SELECTS:
            kept = tl.load(flags + rows, kept, 0) != 0
            skipped += tl.sum(((rows < count) & ~kept).to(tl.int32), 0)
        read += tl.where(kept, stored_bytes(rows, ends, row_bytes), 0)
        first += shares * BLOCK
    add_counts(counters, tl.full((), skipped, tl.int64), length, tl.sum(read, 0))


@triton.jit(do_not_specialize=_SIZES)
def dot(
    data, scales, bias, x, flags, out, counters, live,
    e8, e6, e5, e4, t5, t4, t3, count, length, row_bytes,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, FORMAT: tl.constexpr, BIASED: tl.constexpr,
    SELECTS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tokens). x has `WIDTH` values. A row that is not selected gives 0."""
    token, first = tl.program_id(1), tl.program_id(0) * ROWS
    rows, ends = first + tl.arange(0, ROWS), (e8, e6, e5, e4, t5, t4, t3, count)
    flags, kept, result = flags + token * count, rows < count, tl.zeros((ROWS,), tl.float32)
    share, shares = tl.program_id(0), tl.num_programs(0)
    if (share * 256 < count) & (token < tl.load(live)):
        _count(flags, counters, share, shares, ends, length, row_bytes, SELECTS, 256)
    if SELECTS:
        kept = tl.load(flags + rows, kept, 0) != 0
    if tl.max(kept.to(tl.int32), 0) > 0:
        OWN: tl.constexpr = 16 if FORMAT == ROTATED else 1  # neighbouring pairs in one thread
        sums = tl.zeros((ROWS, SPAN // OWN), tl.float32)
        x += token * WIDTH
        # Addresses worked out ahead, for every kind of row, would fill the registers.
        for start in tl.range(0, PAIRS, SPAN, disable_licm=True):
            low, high = tile(data, first, kept, start, ends, PAIRS, FORMAT, SPAN)
            if FORMAT == ROTATED:
                both = low * load_by_word(x, start, PAIRS, SPAN)
                both += high * load_by_word(x + PAIRS, start, PAIRS, SPAN)
            else:
                left, right = columns_of(start + tl.arange(0, SPAN)[None, :], FORMAT)
                both = low * tl.load(x + left, left < WIDTH, 0)
                both += high * tl.load(x + right, right < WIDTH, 0)
            sums += tl.sum(tl.reshape(both, (ROWS, SPAN // OWN, OWN)), 2)
        result = tl.sum(sums, 1)
        if FORMAT == ROTATED:
            result *= tl.load(scales + rows, kept, 0)
        if BIASED:
            result += tl.load(bias + rows, kept, 0)
    tl.store(out + token * count + rows, tl.where(kept, result, 0.0), rows < count)


@triton.jit(do_not_specialize=_SIZES)
def halve(
    x, halves, peaks, width, flags, counters, live,
    e8, e6, e5, e4, t5, t4, t3, count, length, row_bytes,
    SELECTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: tokens. x in float16, in units of its largest value. It also does the counting."""
    token, first, peak = tl.program_id(0), 0, 1e-30
    x, halves = x + token * width, halves + token * width
    while first < width:
        at = first + tl.arange(0, BLOCK)
        peak = tl.maximum(peak, tl.max(tl.abs(tl.load(x + at, at < width, 0)), 0))
        first += BLOCK
    first = 0
    while first < width:
        at = first + tl.arange(0, BLOCK)
        tl.store(halves + at, (tl.load(x + at, at < width, 0) / peak).to(tl.float16), at < width)
        first += BLOCK
    tl.store(peaks + token, peak)
    if token < tl.load(live):
        ends = e8, e6, e5, e4, t5, t4, t3, count
        _count(flags + token * count, counters, 0, 1, ends, length, row_bytes, SELECTS, BLOCK)


@triton.jit(do_not_specialize=[*ENDS, "count", "first", "tokens"])
def dot_many(
    data, scales, bias, halves, peaks, flags, out, stride, first, tokens,
    e8, e6, e5, e4, t5, t4, t3, count,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, FORMAT: tl.constexpr, BIASED: tl.constexpr,
    SELECTS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tiles of tokens). Rows that no token of a tile selected are not read.
    `data` holds those from number `first` on, of `stride` in all."""
    scales, bias, flags, out = scales + first, bias + first, flags + first, out + first
    top, ends = tl.program_id(0) * ROWS, (e8, e6, e5, e4, t5, t4, t3, count)
    rows = top + tl.arange(0, ROWS)
    items = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    inside = (rows < count)[:, None] & (items < tokens)[None, :]
    places, kept = items[None, :] * stride + rows[:, None], inside
    if SELECTS:
        kept = tl.load(flags + places, inside, 0) != 0
    live, sums = tl.max(kept.to(tl.int32), 1) > 0, tl.zeros((ROWS, TOKENS), tl.float32)
    x, held = halves + items[None, :] * WIDTH, (items < tokens)[None, :]
    for start in range(0, PAIRS, SPAN):
        low, high = tile(data, top, live, start, ends, PAIRS, FORMAT, SPAN)
        left, right = columns_of(start + tl.arange(0, SPAN)[:, None], FORMAT)
        sums = tl.dot(low.to(tl.float16), tl.load(x + left, held & (left < WIDTH), 0), sums)
        sums = tl.dot(high.to(tl.float16), tl.load(x + right, held & (right < WIDTH), 0), sums)
    sums *= tl.load(peaks + items, items < tokens, 0)[None, :]
    if FORMAT == ROTATED:
        sums *= tl.load(scales + rows, live, 0)[:, None]
    if BIASED:
        sums += tl.load(bias + rows, live, 0)[:, None]
    tl.store(out + places, tl.where(kept, sums, 0.0), inside)
