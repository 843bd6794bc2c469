"""Attention over a pool of slots, split over its keys as in Flash-Decoding.

`table` has a row for each of the step's tokens, and `slots` the sequence and position that each
slot holds. A query sees the slots of its own sequence, so no address changes from step to step.
With an index, it finds the slot of a position in `order`, from its token's START on. `rope` has
each token's cosines, its sines, and a gain for its queries. A head is handled as two halves, which
RoPE pairs, each padded to `HALF`.
"""

import triton
import triton.language as tl

from hotcold.backends.gpu import table as columns

_COLUMNS, _SEQUENCE, _POSITION, _SLOT, _START = map(
    tl.constexpr,
    (columns.COLUMNS, columns.SEQUENCE, columns.POSITION, columns.SLOT, columns.START),
)


@triton.jit
def as_half(x):
    """A NaN in the pool would reach every sequence. Its own still has it, in the residual."""
    return tl.where(x == x, tl.minimum(tl.maximum(x, -65504.0), 65504.0), 0.0).to(tl.float16)


@triton.jit
def rotated(head, rope, at, inside, SIZE: tl.constexpr):
    front, back = tl.load(head + at, inside, 0), tl.load(head + SIZE // 2 + at, inside, 0)
    cos, sin = tl.load(rope + at, inside, 0), tl.load(rope + SIZE // 2 + at, inside, 0)
    return front * cos - back * sin, back * cos + front * sin


@triton.jit
def _store(
    qkv, rope, pool, capacity, slot, head,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    at = tl.arange(0, HALF)
    inside = (at < SIZE // 2) & (slot >= 0)  # a token that pads the step has no slot
    front, back = rotated(qkv + (HEADS + head) * SIZE, rope, at, inside, SIZE)
    keys = pool + (head.to(tl.int64) * capacity + slot) * SIZE + at
    tl.store(keys, as_half(front), inside)
    tl.store(keys + SIZE // 2, as_half(back), inside)
    values = pool + ((KV_HEADS + head).to(tl.int64) * capacity + slot) * SIZE + at
    new = qkv + (HEADS + KV_HEADS + head) * SIZE + at
    tl.store(values, as_half(tl.load(new, inside, 0)), inside)
    tl.store(values + SIZE // 2, as_half(tl.load(new + SIZE // 2, inside, 0)), inside)


@triton.jit
def store(
    qkv, stride, rope, table, pool, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Grid: (key heads, tokens). Rotates a token's key, and puts it and its value in its slot."""
    head, token = tl.program_id(0), tl.program_id(1)
    qkv, rope = qkv + token * stride, rope + token * (SIZE + 1)
    slot = tl.load(table + token * _COLUMNS + _SLOT)
    _store(qkv, rope, pool, capacity, slot, head, HEADS, KV_HEADS, SIZE, HALF)


@triton.jit
def _add_scores(scores, front, back, keys, mask, SIZE: tl.constexpr):
    scores = tl.dot(front, tl.trans(tl.load(keys, mask, 0)), scores)
    return tl.dot(back, tl.trans(tl.load(keys + SIZE // 2, mask, 0)), scores)


@triton.jit
def seen_in(slots, block, extent, sequence, position, window):
    """(queries, slots of the block): whether one sees the other."""
    holder = tl.load(slots + 2 * block, block < extent, 0)[None, :]
    age = position - tl.load(slots + 2 * block + 1, block < extent, 0)[None, :]
    return (holder == sequence) & (age >= 0) & (age < window)


@triton.jit
def _picked_slots(row, picked, order, entries, extent, SPAN: tl.constexpr):
    """A token's `extent` entries are the positions of its picked groups, and then of its unfinished
    one. Returns the slots of some, with -1 for those that it does not see."""
    position, picks = tl.load(row + _POSITION), extent // SPAN - 1
    complete, pick = (position + 1) // SPAN, entries // SPAN
    group = tl.load(picked + pick, pick < picks, 0).to(tl.int32)
    at = tl.where(pick < picks, group, complete) * SPAN + entries % SPAN
    seen = tl.where(pick < picks, group < complete, (pick == picks) & (at <= position))
    start = tl.load(row + _START)  # -1 for a token that pads the step
    return tl.load(order + start + at, seen & (start >= 0), -1)


@triton.jit
def softmax_step(scores, seen, peak, total):
    """The highest score and the sum of weights with one more block of keys, what the earlier sums
    of values fade by, and the block's weights."""
    scores = tl.where(seen, scores, -float("inf"))
    highest = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp(peak - highest), tl.exp(scores - highest[:, None]).to(tl.float16)
    return highest, total * fade + tl.sum(weights.to(tl.float32), 1), fade[:, None], weights


@triton.jit(do_not_specialize=["tokens", "extent", "splits", "window"])
def attend(
    qkv, stride, rope, table, pool, capacity, slots, picked, partial, tokens, extent, splits,
    window, cap, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    HALF: tl.constexpr, CAPPED: tl.constexpr, STORES: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (key heads, splits, tiles of queries). A split takes every `splits`-th block of slots.

    `partial` gets, for each token, head and split, the weighted values, the highest score and the
    sum of weights. A step of one token `STORES` here, in the split that then reads its slot.

    Unless `SPAN` is 0, an index has `picked` groups of so many positions for each token. A tile
    then has the queries of only one token, `slots` is the `order`, and the blocks are of entries.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    head, split = tl.program_id(0), tl.program_id(1)
    if STORES:
        slot = tl.load(table + _SLOT)
        if slot // KEYS % splits == split:
            _store(qkv, rope, pool, capacity, slot, head, HEADS, KV_HEADS, SIZE, HALF)
        tl.debug_barrier()
    queries, at = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, HALF)[None, :]
    token, own = queries // GROUP, head * GROUP + queries % GROUP
    live = token < tokens
    if SPAN:
        TILES: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
        only, queries = tl.program_id(2) // TILES, queries % (TILES * QUERIES)
        token, own, live = only + 0 * queries, head * GROUP + queries, queries < GROUP
        picked += only * (extent // SPAN - 1)
    sequence = tl.load(table + token * _COLUMNS + _SEQUENCE, live, -2)[:, None]
    position = tl.load(table + token * _COLUMNS + _POSITION, live, 0)[:, None]
    inside, rope = live[:, None] & (at < SIZE // 2), rope + token[:, None] * (SIZE + 1)
    qkv = qkv + (token * stride + own * SIZE)[:, None]
    front, back = rotated(qkv, rope, at, inside, SIZE)
    front, back, gain = as_half(front), as_half(back), tl.load(rope + SIZE, live[:, None], 0)

    keys = pool + head.to(tl.int64) * capacity * SIZE
    values = pool + (KV_HEADS + head).to(tl.int64) * capacity * SIZE + at
    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    front_sums = tl.zeros((QUERIES, HALF), tl.float32)
    back_sums, first = front_sums, split * KEYS
    while first < extent:
        block = first + tl.arange(0, KEYS)
        if SPAN:
            block = _picked_slots(table + only * _COLUMNS, picked, slots, block, extent, SPAN)
            seen = live[:, None] & (block >= 0)[None, :]
        else:
            seen = seen_in(slots, block, extent, sequence, position, window)
        needed = tl.max(seen.to(tl.int32), 0)
        if tl.max(needed, 0) > 0:
            cells, mask = block[:, None] * SIZE, (needed > 0)[:, None] & (at < SIZE // 2)
            scores = tl.zeros((QUERIES, KEYS), tl.float32)
            if HALF <= 128:
                scores = _add_scores(scores, front, back, keys + cells + at, mask, SIZE)
            else:  # in pieces, or a card without tensor cores would run out of registers
                for start in range(0, HALF, 64):
                    piece = start + tl.arange(0, 64)[None, :]
                    within = piece < SIZE // 2
                    left, right = rotated(qkv, rope, piece, live[:, None] & within, SIZE)
                    read = (needed > 0)[:, None] & within
                    scores = _add_scores(
                        scores, as_half(left), as_half(right), keys + cells + piece, read, SIZE
                    )
            scores *= gain
            if CAPPED:
                scores = cap - 2 * cap / (tl.exp(2 * scores / cap) + 1)
            peak, total, fade, weights = softmax_step(scores, seen, peak, total)
            front_sums *= fade
            front_sums = tl.dot(weights, tl.load(values + cells, mask, 0), front_sums)
            back_sums *= fade
            back_sums = tl.dot(weights, tl.load(values + cells + SIZE // 2, mask, 0), back_sums)
        first += splits * KEYS
    partial += ((token * HEADS + own) * splits + split) * (SIZE + 2)
    tl.store(partial[:, None] + at, front_sums, inside)
    tl.store(partial[:, None] + SIZE // 2 + at, back_sums, inside)
    tl.store(partial + SIZE, peak, live)
    tl.store(partial + SIZE + 1, total, live)


@triton.jit(do_not_specialize=["splits"])
def combine(
    partial, sinks, out, splits,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SINKS: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of outputs, tokens). A sink takes its share of the softmax, with no value."""
    token, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head, split, inside = at // SIZE, tl.arange(0, SPLITS)[:, None], at < HEADS * SIZE
    partial += ((token * HEADS + head[None, :]) * splits + split) * (SIZE + 2)
    mask = (split < splits) & inside[None, :]
    peaks, sink = tl.load(partial + SIZE, mask, -1e30), tl.load(sinks + head, inside & SINKS, -1e38)
    peak = tl.maximum(tl.max(peaks, 0), sink)
    fade = tl.exp(peaks - peak[None, :])
    total = tl.sum(fade * tl.load(partial + SIZE + 1, mask, 0), 0) + tl.exp(sink - peak)
    sums = tl.sum(fade * tl.load(partial + (at % SIZE)[None, :], mask, 0), 0)
    tl.store(out + token * HEADS * SIZE + at, sums / tl.maximum(total, 1e-30), inside)
