"""Triton kernels on stored rows. Sums run in a fixed order, and only counters use atomics.

A token's selected rows are first listed, so that no later work is spent on the others. Loops are
`while` loops, since the interpreter cannot take a `range` of a run-time value.
"""

import triton
import triton.language as tl

# A pair is the two values in one byte of a 4-bit row, `RUN` columns apart. f16 is read likewise.
F16, Q4_0, Q4_0_T, ROTATED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
FORMATS = {"f16": 0, "q4_0": 1, "q4_0_t": 2, "rotated": 3}


@triton.jit
def _columns(pairs, FORMAT: tl.constexpr):
    """The two columns of each pair."""
    RUN: tl.constexpr = 16 if FORMAT <= Q4_0 else 32
    low = pairs // RUN * (2 * RUN) + pairs % RUN
    return low, low + RUN


@triton.jit
def _low_bits(rows, wide, six, five):
    """How many bits each row has beyond 4."""
    thin = tl.where(rows < wide + six, 2, tl.where(rows < wide + six + five, 1, 0))
    return tl.where(rows < wide, 4, thin)


@triton.jit
def _stored_bytes(rows, kept, wide, six, five, row_bytes):
    low = (2 * row_bytes * _low_bits(rows, wide, six, five) + 255) // 256 * 32
    return tl.sum(tl.where(kept, row_bytes + low, 0), 0)


@triton.jit
def _tile(
    data, rows, live, pairs, count, wide, six, five, PAIRS: tl.constexpr, FORMAT: tl.constexpr
):
    """Both values of (rows, pairs) in float32; rotated rows are in units of their scales.

    Outside `live` rows and the `PAIRS` of a row, they are finite and mean nothing.
    """
    mask = live[:, None] & (pairs < PAIRS)[None, :]
    row = rows.to(tl.int64)[:, None]
    first, second = _columns(pairs[None, :], FORMAT)
    halves = data.to(tl.pointer_type(tl.float16))
    if FORMAT == F16:
        low = tl.load(halves + row * (2 * PAIRS) + first, mask, 0).to(tl.float32)
        high = tl.load(halves + row * (2 * PAIRS) + second, mask, 0).to(tl.float32)
    elif FORMAT == Q4_0:
        block = row * (PAIRS // 16) + pairs[None, :] // 16  # 18 bytes: a scale, then 16 pairs
        scale = tl.load(halves + block * 9, mask, 0).to(tl.float32)
        codes = tl.load(data + block * 18 + 2 + pairs[None, :] % 16, mask, 0).to(tl.int32)
        low = ((codes & 15).to(tl.float32) - 8) * scale
        high = ((codes >> 4).to(tl.float32) - 8) * scale
    elif FORMAT == Q4_0_T:
        codes = tl.load(data + row * PAIRS + pairs[None, :], mask, 0).to(tl.int32)
        scales = halves + (row // 32 * 4 + count) * (PAIRS // 2)  # after all the rows
        low = ((codes & 15).to(tl.float32) - 8) * tl.load(scales + first, mask, 0).to(tl.float32)
        high = ((codes >> 4).to(tl.float32) - 8) * tl.load(scales + second, mask, 0).to(tl.float32)
    else:
        codes = tl.load(data + row * PAIRS + pairs[None, :], mask, 0).to(tl.int32)
        # The low bits follow all the rows: those of 8-bit rows, then of 6-bit and of 5-bit rows.
        start = (count + tl.minimum(row, wide)) * PAIRS
        start += tl.minimum(tl.maximum(row - wide, 0), six) * ((PAIRS + 63) // 64 * 32)
        start += tl.maximum(row - wide - six, 0) * ((PAIRS + 127) // 128 * 32)
        bits = _low_bits(rows, wide, six, five)[:, None]
        place = (pairs // 32 * 2)[None, :] * bits
        more = tl.load(data + start + place // 8 * 32 + pairs[None, :] % 32, mask & (bits > 0), 0)
        more, step = more.to(tl.int32) >> (place % 8), 1 << bits
        middle = 8 * step - 0.5
        low = ((codes & 15) * step + (more & (step - 1))).to(tl.float32) - middle
        high = ((codes >> 4) * step + ((more >> bits) & (step - 1))).to(tl.float32) - middle
    return low, high


@triton.jit
def _append(listed, total, rows, kept):
    """Puts the kept rows after the `total` that are listed. Returns their places."""
    places = total + tl.cumsum(kept.to(tl.int32), 0) - 1
    tl.store(listed + places, rows, kept)
    return places


@triton.jit(do_not_specialize=["count", "wide", "six", "five", "length", "row_bytes"])
def list_flagged(
    flags, listed, totals, counters, count, wide, six, five, length, row_bytes, BLOCK: tl.constexpr
):
    """Grid: tokens. Lists the rows whose flags are set."""
    token = tl.program_id(0)
    first, total, stored = 0, 0, 0
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        kept = tl.load(flags + token * count + rows, rows < count, 0) != 0
        _append(listed + token * count, total, rows, kept)
        total += tl.sum(kept.to(tl.int32), 0)
        stored += _stored_bytes(rows, kept, wide, six, five, row_bytes)
        first += BLOCK
    tl.store(totals + token, total)
    tl.atomic_add(counters, (count - total).to(tl.int64) * length)
    tl.atomic_add(counters + 1, stored.to(tl.int64))


@triton.jit
def _inputs(x, order, centre, norms, rows, count, threshold):
    """Centred inputs in the rows' order, and which of them are below the threshold."""
    inside = rows < count
    values = tl.load(x + tl.load(order + rows, inside, 0), inside, 0)
    values -= tl.load(centre + rows, inside, 0)
    return values, inside & (tl.abs(values) * tl.load(norms + rows, inside, 0) < threshold)


@triton.jit(do_not_specialize=["count", "wide", "six", "five", "length", "row_bytes", "most"])
def list_inputs(
    x, order, centre, norms, scales, sparse, listed, multipliers, totals, counters,
    count, wide, six, five, length, row_bytes, threshold, most,
    SCALED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: tokens. Lists the rows that a site reads, with their multipliers.

    A token that is not sparse, or that would skip more than `most` rows, skips only zeros.
    """
    token = tl.program_id(0)
    x += token * count
    first, skipped = 0, 0
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        values, small = _inputs(x, order, centre, norms, rows, count, threshold)
        skipped += tl.sum(small.to(tl.int32), 0)
        first += BLOCK
    skips = (tl.load(sparse + token) != 0) & (skipped <= most)
    applied = tl.where(skips, threshold, 0.0)
    first, total, stored = 0, 0, 0
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        values, small = _inputs(x, order, centre, norms, rows, count, applied)
        kept = ~((values == 0) | small)  # a NaN goes on, to end in an error
        if SCALED:
            values *= tl.load(scales + rows, kept, 0)
        places = _append(listed + token * count, total, rows, kept)
        tl.store(multipliers + token * count + places, values, kept)
        total += tl.sum(kept.to(tl.int32), 0)
        stored += _stored_bytes(rows, kept, wide, six, five, row_bytes)
        first += BLOCK
    tl.store(totals + token, total)
    tl.atomic_add(counters, tl.where(skips, skipped, 0).to(tl.int64) * length)
    tl.atomic_add(counters + 1, stored.to(tl.int64))


@triton.jit(do_not_specialize=["count", "wide", "six", "five"])
def dot(
    data, scales, bias, x, listed, totals, out, count, wide, six, five,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, FORMAT: tl.constexpr, BIASED: tl.constexpr,
    LISTED: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tokens). Each listed row, or each row, times x of `WIDTH` values."""
    token, first = tl.program_id(1), tl.program_id(0) * ROWS
    total = count
    if LISTED:
        total = tl.load(totals + token)
    if first < total:
        rows = first + tl.arange(0, ROWS)
        live = rows < total
        if LISTED:
            rows = tl.load(listed + token * count + rows, live, 0)
        sums = tl.zeros((ROWS, SPAN), tl.float32)
        for start in range(0, PAIRS, SPAN):
            pairs = start + tl.arange(0, SPAN)
            low, high = _tile(data, rows, live, pairs, count, wide, six, five, PAIRS, FORMAT)
            left, right = _columns(pairs, FORMAT)
            sums += low * tl.load(x + token * WIDTH + left, left < WIDTH, 0)[None, :]
            sums += high * tl.load(x + token * WIDTH + right, right < WIDTH, 0)[None, :]
        result = tl.sum(sums, 1)
        if FORMAT == ROTATED:
            result *= tl.load(scales + rows, live, 0)
        if BIASED:
            result += tl.load(bias + rows, live, 0)
        tl.store(out + token * count + rows, result, live)


@triton.jit(do_not_specialize=["count", "wide", "six", "five", "parts"])
def axpy(
    data, listed, multipliers, totals, partial, count, wide, six, five, parts,
    PAIRS: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of pairs, parts, tokens). A part sums every `parts`-th tile of listed rows."""
    part, token = tl.program_id(1), tl.program_id(2)
    pairs = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    total, first = tl.load(totals + token), part * ROWS
    low_sums, high_sums = tl.zeros((ROWS, SPAN), tl.float32), tl.zeros((ROWS, SPAN), tl.float32)
    while first < total:
        places = first + tl.arange(0, ROWS)
        live = places < total
        rows = tl.load(listed + token * count + places, live, 0)
        weights = tl.load(multipliers + token * count + places, live, 0)[:, None]
        low, high = _tile(data, rows, live, pairs, count, wide, six, five, PAIRS, FORMAT)
        low_sums += low * weights
        high_sums += high * weights
        first += parts * ROWS
    left, right = _columns(pairs, FORMAT)
    partial += (token * parts + part) * (2 * PAIRS)
    tl.store(partial + left, tl.sum(low_sums, 0), pairs < PAIRS)
    tl.store(partial + right, tl.sum(high_sums, 0), pairs < PAIRS)


@triton.jit(do_not_specialize=["count", "wide", "six", "five", "first", "end"])
def unpack(
    data, out, count, wide, six, five, first, end,
    PAIRS: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tiles of pairs). Rows `first` to `end` in float16.

    Rotated levels are divided by 16, to keep their sums far from float16's limit.
    """
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    pairs = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    live = first + places < end
    low, high = _tile(data, first + places, live, pairs, count, wide, six, five, PAIRS, FORMAT)
    if FORMAT == ROTATED:
        low, high = low * 0.0625, high * 0.0625
    left, right = _columns(pairs[None, :], FORMAT)
    mask = live[:, None] & (pairs < PAIRS)[None, :]
    tl.store(out + places[:, None] * (2 * PAIRS) + left, low.to(tl.float16), mask)
    tl.store(out + places[:, None] * (2 * PAIRS) + right, high.to(tl.float16), mask)


@triton.jit
def _signs(bits):
    """-1 where an odd number of the four low bits is set, else 1."""
    bits = bits ^ (bits >> 2)
    return (1 - 2 * ((bits ^ (bits >> 1)) & 1)).to(tl.float32)


@triton.jit
def _hadamard(grid, left):
    """Of 256 values as 16 lines of 16. If only `left` remain, in blocks of 128 and then 64."""
    a, b = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    grid = tl.sum(grid[:, None, :] * _signs(a & b)[None, :, :], 2)
    lines = tl.where(left >= 256, 16, tl.where(a < left // 128 * 8, 8, 4))
    scale = tl.where(lines == 16, 0.0625, tl.where(lines == 8, 0.08838834764831845, 0.125))
    mix = tl.where(a // lines == b // lines, _signs(a & b & (lines - 1)) * scale, 0.0)
    # `mix` is symmetric. Triton would turn a sum over axis 1 into a product in TF32, of 10 bits.
    return tl.sum(mix[:, :, None] * grid[:, None, :], 0)


@triton.jit
def rotate(x, columns, out, length, padded):
    """Grid: (blocks of 256, tokens). x as `dot` needs it for rotated rows."""
    token, start = tl.program_id(1), tl.program_id(0) * 256
    at = start + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    grid = tl.load(x + token * length + at, at < length, 0) * tl.load(columns + at, at < length, 0)
    tl.store(out + token * padded + at, _hadamard(grid, padded - start), at < padded)


@triton.jit(do_not_specialize=["parts", "add"])
def finish(partial, columns, bias, out, parts, length, padded, add, ROTATE: tl.constexpr):
    """Grid: (blocks of 256, tokens). Adds up `axpy`'s parts, undoes the rotation, adds the bias."""
    token, start = tl.program_id(1), tl.program_id(0) * 256
    at = start + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    grid, first = tl.zeros((16, 16), tl.float32), 0
    while first < parts:
        part = first + tl.arange(0, 8)[:, None, None]
        mask = (part < parts) & (at < padded)[None, :, :]
        grid += tl.sum(tl.load(partial + (token * parts + part) * padded + at[None], mask, 0), 0)
        first += 8
    inside = at < length
    if ROTATE:
        grid = _hadamard(grid, padded - start) * tl.load(columns + at, inside, 0)
    out += token * length
    grid += tl.load(bias + at, inside, 0) + tl.load(out + at, at < length * add, 0)
    tl.store(out + at, grid, inside)
