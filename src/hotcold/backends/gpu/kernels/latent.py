"""Latent attention, with the heads' matrices absorbed into the queries and the outputs.

A slot of the pool holds a latent of `RANK` elements and then its rotary key, of `ROTARY`. All heads
meet that as their key, and the latent as their value. `attention.py` describes the other arrays.
"""

import triton
import triton.language as tl

from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.kernels.attention import as_half, rotated, seen_in, softmax_step

_COLUMNS, _SEQUENCE, _POSITION, _SLOT = map(
    tl.constexpr, (columns.COLUMNS, columns.SEQUENCE, columns.POSITION, columns.SLOT)
)


@triton.jit
def store_latents(
    queries, queries_stride, latents, stride, rope, table, pool, absorbed,
    HEADS: tl.constexpr, STILL: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    ALL_HEADS: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Grid: tokens. It also rotates the queries, into their place in `absorbed`, which is
    (tokens, heads, RANK + ROTARY) float16."""
    token, at, pair = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, HALF)
    slot = tl.load(table + token * _COLUMNS + _SLOT)  # a token that pads the step has none
    latents, rope = latents + token * stride, rope + token * (ROTARY + 1)
    pool += slot.to(tl.int64) * (RANK + ROTARY)
    inside = (at < RANK) & (slot >= 0)
    tl.store(pool + at, as_half(tl.load(latents + at, inside, 0)), inside)
    paired = (pair < ROTARY // 2) & (slot >= 0)
    front, back = rotated(latents + RANK, rope, pair, paired, ROTARY)
    tl.store(pool + RANK + pair, as_half(front), paired)
    tl.store(pool + RANK + ROTARY // 2 + pair, as_half(back), paired)

    head = tl.arange(0, ALL_HEADS)[:, None]
    pairs = pair[None, :] + 0 * head
    mask = (head < HEADS) & (pairs < ROTARY // 2)
    queries += token * queries_stride + head * (STILL + ROTARY) + STILL
    fronts, backs = rotated(queries, rope, pairs, mask, ROTARY)
    absorbed += (token * HEADS + head) * (RANK + ROTARY) + RANK + pairs
    tl.store(absorbed, as_half(fronts), mask)
    tl.store(absorbed + ROTARY // 2, as_half(backs), mask)


@triton.jit(do_not_specialize=["tokens"])
def by_head(
    x, x_stride, x_head, data, out, out_head, counters, live, tokens,
    HEADS: tl.constexpr, ROWS: tl.constexpr, RANK: tl.constexpr, ROW_BYTES: tl.constexpr,
    BYTES: tl.constexpr, ABSORBS: tl.constexpr, TOKENS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (heads, tiles of outputs, tiles of tokens). Each head has a matrix of (ROWS, RANK), in
    float16 or as `rows/q8_row.py` has it. If it `ABSORBS`, the head's part of x weighs the rows,
    and the sums are float16. Otherwise that part meets each row."""
    INPUTS: tl.constexpr = ROWS if ABSORBS else RANK
    OUTPUTS: tl.constexpr = RANK if ABSORBS else ROWS
    head, token = tl.program_id(0), (tl.program_id(2) * TOKENS + tl.arange(0, TOKENS))[:, None]
    outputs = (tl.program_id(1) * SPAN + tl.arange(0, SPAN))[None, :]
    x, sums = x + token * x_stride + head * x_head, tl.zeros((TOKENS, SPAN), tl.float32)
    for first in range(0, INPUTS, SPAN):
        at = first + tl.arange(0, SPAN)
        if ABSORBS:
            row, column = at[:, None], outputs
        else:
            row, column = outputs, at[:, None]
        start, mask = data + (head * ROWS + row) * ROW_BYTES, (row < ROWS) & (column < RANK)
        if BYTES:
            scales = tl.load((start + RANK).to(tl.pointer_type(tl.float32)), row < ROWS, 0)
            codes = tl.load(start.to(tl.pointer_type(tl.int8)) + column, mask, 0)
            weights = (codes.to(tl.float32) * scales).to(tl.float16)
        else:
            weights = tl.load(start.to(tl.pointer_type(tl.float16)) + column, mask, 0)
        inputs = tl.load(x + at[None, :], (token < tokens) & (at < INPUTS)[None, :], 0)
        sums = tl.dot(as_half(inputs), weights, sums)
    out += (token * HEADS + head) * out_head + outputs
    tl.store(out, as_half(sums) if ABSORBS else sums, (token < tokens) & (outputs < OUTPUTS))
    if head + tl.program_id(1) + tl.program_id(2) == 0:
        read = tl.minimum(tokens, tl.load(live)).to(tl.int64) * (HEADS * ROWS * ROW_BYTES)
        tl.atomic_add(counters + 1, read, sem="relaxed")


@triton.jit(do_not_specialize=["tokens", "extent", "splits"])
def attend_latents(
    absorbed, table, pool, slots, partial, tokens, extent, splits, gain,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Grid: (splits, tiles of queries). It fills `partial` as `attention.attend` does."""
    CACHED: tl.constexpr = RANK + ROTARY
    split, queries = tl.program_id(0), tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    token, at = queries // HEADS, tl.arange(0, BLOCK)[None, :]
    live = token < tokens
    sequence = tl.load(table + token * _COLUMNS + _SEQUENCE, live, -2)[:, None]
    position = tl.load(table + token * _COLUMNS + _POSITION, live, 0)[:, None]
    absorbed += queries[:, None] * CACHED
    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums, first = tl.zeros((QUERIES, BLOCK), tl.float32), split * KEYS
    while first < extent:
        block = first + tl.arange(0, KEYS)
        seen = seen_in(slots, block, extent, sequence, position, 2**31 - 1)
        needed = tl.max(seen.to(tl.int32), 0)
        if tl.max(needed, 0) > 0:
            cells, read = pool + block[:, None].to(tl.int64) * CACHED, (needed > 0)[:, None]
            scores = tl.zeros((QUERIES, KEYS), tl.float32)
            for start in range(0, CACHED, 64):
                piece = start + tl.arange(0, 64)[None, :]
                some = tl.load(absorbed + piece, live[:, None] & (piece < CACHED), 0)
                keys = tl.load(cells + piece, read & (piece < CACHED), 0)
                scores = tl.dot(some, tl.trans(keys), scores)
            peak, total, fade, weights = softmax_step(scores * gain, seen, peak, total)
            sums = tl.dot(weights, tl.load(cells + at, read & (at < RANK), 0), sums * fade)
        first += splits * KEYS
    partial += (queries * splits + split) * (RANK + 2)
    tl.store(partial[:, None] + at, sums, live[:, None] & (at < RANK))
    tl.store(partial + RANK, peak, live)
    tl.store(partial + RANK + 1, total, live)
