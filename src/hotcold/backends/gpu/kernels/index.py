"""An attention's index: its keys, and the scores by which a token picks groups of positions.

In the pool, a slot's planes of values are followed by planes that hold 2 * `DIM` elements. The
first half is the position's own key. If the position ends a group, the second is that group's key.
So a group's key is copied, stored and forgotten along with its last position.

`index` has each token's queries and then its key. `attention.py` describes the other arrays.
"""

import triton
import triton.language as tl

from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.kernels.attention import as_half

_COLUMNS, _SEQUENCE, _POSITION, _SLOT, _START = map(
    tl.constexpr,
    (columns.COLUMNS, columns.SEQUENCE, columns.POSITION, columns.SLOT, columns.START),
)


@triton.jit
def _cells(planes, capacity, slot, at, SIZE: tl.constexpr):
    return planes + ((at // SIZE).to(tl.int64) * capacity + slot) * SIZE + at % SIZE


@triton.jit
def _turning(rope, at, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """Element `at` rotates to itself times the cosine, plus its partner times the signed sine."""
    turns, front = at < 2 * PAIRS, at < PAIRS
    pair = tl.where(front, at, at - PAIRS)
    cos, sin = tl.load(rope + pair, turns, 1), tl.load(rope + SIZE // 2 + pair, turns, 0)
    return tl.where(front, at + PAIRS, tl.where(turns, pair, at)), cos, tl.where(front, -sin, sin)


@triton.jit
def store_keys(
    index, stride, rope, table, planes, capacity, order, weight, back, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: tokens. `back` is the row of `rope` that turns a group's last position to its first."""
    token, at = tl.program_id(0), tl.arange(0, BLOCK)
    row, inside = table + token * _COLUMNS, at < DIM
    slot, position = tl.load(row + _SLOT), tl.load(row + _POSITION)
    if slot < 0:
        return
    index += token * stride + HEADS * DIM + at
    key = as_half(tl.load(index, inside, 0))
    tl.store(_cells(planes, capacity, slot, at, SIZE), key, inside)
    if (position + 1) % GROUP != 0:
        return
    total, age = key.to(tl.float32), 1
    while age < GROUP:
        # The key of a token of this launch may not be in the pool yet.
        if tl.load(row - age * _COLUMNS + _SEQUENCE, age <= token, -1) == tl.load(row + _SEQUENCE):
            key = as_half(tl.load(index - age * stride, inside, 0))
        else:
            earlier = tl.load(order + tl.load(row + _START) + position - age)
            key = tl.load(_cells(planes, capacity, earlier, at, SIZE), inside, 0)
        total += key.to(tl.float32)
        age += 1
    mean = total / GROUP
    normed = mean / tl.sqrt(tl.sum(mean * mean, 0) / DIM + eps) * tl.load(weight + at, inside, 0)
    partner, cos, sin = _turning(rope + token * (SIZE + 1), at, SIZE, PAIRS)
    turned = normed * cos + tl.gather(normed, partner, 0) * sin
    partner, cos, sin = _turning(back, at, SIZE, PAIRS)
    turned = turned * cos + tl.gather(turned, partner, 0) * sin
    tl.store(_cells(planes, capacity, slot, DIM + at, SIZE), as_half(turned), inside)


@triton.jit(do_not_specialize=["groups", "picks"])
def rank_groups(
    index, stride, rope, table, planes, capacity, order, ranks, groups, picks,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of groups, tokens). `ranks` is (tokens, groups) int64. No two of a token's are
    equal: the higher is that of the better group, or of the earlier of equals. Groups that are not
    complete rank last. A token with no more complete groups than `picks` reads no key."""
    token, group = tl.program_id(1), tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    row, at = table + token * _COLUMNS, tl.arange(0, BLOCK)
    complete, scores = (tl.load(row + _POSITION) + 1) // GROUP, tl.zeros((KEYS,), tl.float32)
    if (complete > picks) & (tl.program_id(0) * KEYS < complete):
        last = order + tl.load(row + _START) + group * GROUP + (GROUP - 1)
        slots, inside = tl.load(last, group < complete, 0), at < DIM
        cells = _cells(planes, capacity, slots[:, None], DIM + at[None, :], SIZE)
        keys = tl.load(cells, (group < complete)[:, None] & inside[None, :], 0).to(tl.float32)
        partner, cos, sin = _turning(rope + token * (SIZE + 1), at, SIZE, PAIRS)
        for head in range(HEADS):
            own = index + token * stride + head * DIM
            query = tl.load(own + at, inside, 0) * cos + tl.load(own + partner, inside, 0) * sin
            scores += tl.maximum(tl.sum(keys * query[None, :], 1), 0.0)
    # Floats that are not negative rise with their bits.
    bits = tl.where(group < complete, scores.to(tl.int32, bitcast=True), -1)
    tl.store(ranks + token * groups + group, (bits.to(tl.int64) << 32) - group, group < groups)
