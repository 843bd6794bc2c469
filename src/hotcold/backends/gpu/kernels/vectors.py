"""Kernels on a token's own vectors: norms, activations and a router's picks."""

import triton
import triton.language as tl

from hotcold.parts.common import specs as layer_spec

ACTIVATIONS = (None, *layer_spec.ACTIVATIONS, "sigmoid", layer_spec.CLAMPED_GLU)
NONE, SILU, GELU, GELU_TANH, RELU, RELU2, DRELU, SIGMOID, CLAMPED_GLU = map(
    tl.constexpr, range(len(ACTIVATIONS))
)
_SLOPE, _LIMIT = tl.constexpr(layer_spec.GLU_SLOPE), tl.constexpr(layer_spec.GLU_LIMIT)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def activated(gate, up, threshold, ACTIVATION: tl.constexpr):
    """`up` is all ones if there is none. Every comparison lets NaN through."""
    if ACTIVATION == SILU:
        gate *= sigmoid(gate)
    elif ACTIVATION == GELU:
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION == GELU_TANH:
        gate *= sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    elif ACTIVATION == SIGMOID:
        gate = sigmoid(gate)
    elif ACTIVATION == CLAMPED_GLU:
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        gate *= sigmoid(gate * _SLOPE)
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1
    else:
        gate = tl.where(gate <= threshold, 0.0, gate)
        if ACTIVATION == RELU2:
            gate *= gate
        if ACTIVATION == DRELU:
            up = tl.where(up < 0, 0.0, up)
    return gate * up


@triton.jit(do_not_specialize=["gated"])
def activate(
    gate, up, out, gate_stride, up_stride, size, gated, threshold,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks, tokens)."""
    token, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + token * gate_stride + at, at < size, 0)
    ups = tl.load(up + token * up_stride + at, at < size * gated, 1)
    tl.store(out + token * size + at, activated(gates, ups, threshold, ACTIVATION), at < size)


@triton.jit
def _normed(x, weight, bias, at, inside, mean, gain, BIASED: tl.constexpr):
    values = (tl.load(x + at, inside, 0) - mean) * gain * tl.load(weight + at, inside, 0)
    if BIASED:
        values += tl.load(bias + at, inside, 0)
    return values


@triton.jit(do_not_specialize=["most"])
def norm(
    x, weight, bias, step, out, x_stride, out_stride, size, eps,
    by_row, sparse, allowed, threshold, most,
    BIASED: tl.constexpr, JUDGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, vectors of `size` in each). Each vector's weights lie `step` further on.

    If it `JUDGES` for the site that follows, `allowed` says whether the token may skip rows there:
    it is `sparse`, and would skip no more than `most`.
    """
    token, at = tl.program_id(0), tl.arange(0, BLOCK)
    x += token * x_stride + tl.program_id(1) * size
    weight, bias = weight + tl.program_id(1) * step, bias + tl.program_id(1) * step
    inside, mean = at < size, 0.0
    values = tl.load(x + at, inside, 0)
    if BIASED:
        mean = tl.sum(values, 0) / size
        values = tl.where(inside, values - mean, 0.0)
    gain = 1 / tl.sqrt(tl.sum(values * values, 0) / size + eps)
    if JUDGES:
        first, skipped = 0, 0
        while first < size:  # in pieces, or the registers would not hold both orders of x
            rows = first + tl.arange(0, BLOCK if BLOCK < 2048 else 2048)
            order = tl.load(by_row.to(tl.pointer_type(tl.int32)) + size + rows, rows < size, 0)
            inputs = _normed(x, weight, bias, order, rows < size, mean, gain, BIASED)
            inputs -= tl.load(by_row + 2 * size + rows, rows < size, 0)
            scores = tl.abs(inputs) * tl.load(by_row + 3 * size + rows, rows < size, 0)
            skipped += tl.sum(((rows < size) & (scores < threshold)).to(tl.int32), 0)
            first += 2048
        may = (tl.load(sparse + token) != 0) & (skipped <= most)
        tl.store(allowed + token, may.to(tl.uint8))
    values *= gain * tl.load(weight + at, inside, 0)
    if BIASED:
        values += tl.load(bias + at, inside, 0)
    tl.store(out + token * out_stride + tl.program_id(1) * size + at, values, inside)


@triton.jit
def _first_best(values, allowed, at):
    """Its place. Written so that there is one even if the values are NaN."""
    best = tl.max(tl.where(allowed, values, -float("inf")), 0)
    return tl.min(tl.where(allowed & ~(values < best), at, at.shape[0]), 0)


@triton.jit
def _in_best_groups(scores, at, size, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """Flags the experts of the `KEPT` groups whose two best scores add up to the most."""
    group, worths = at // size, tl.zeros_like(scores)
    for number in range(GROUPS):
        best = at == _first_best(scores, group == number, at)
        second = tl.max(tl.where((group == number) & ~best, scores, -float("inf")), 0)
        worths = tl.where(group == number, tl.sum(tl.where(best, scores, 0.0), 0) + second, worths)
    kept = at < 0
    for _ in range(KEPT):
        kept |= group == _first_best(worths, ~kept & (group < GROUPS), at) // size
    return kept


@triton.jit
def route(
    logits, preference, picks, weights, experts, scale,
    PICKS: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    PREFERS: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: tokens. Of two experts with equal scores, the one with the lower number goes first."""
    token, at = tl.program_id(0), tl.arange(0, BLOCK)
    ranked = tl.load(logits + token * experts + at, at < experts, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(ranked - tl.max(ranked, 0))
        scores /= tl.sum(scores, 0)
    else:
        scores = sigmoid(ranked)
    if PREFERS:
        ranked = scores + tl.load(preference + at, at < experts, -float("inf"))
    allowed = at < experts
    if KEPT < GROUPS:
        allowed = _in_best_groups(
            ranked if PREFERS else scores, at, experts // GROUPS, GROUPS, KEPT
        )
    places = tl.full((BLOCK,), PICKS, tl.int32)  # of each expert among the picks
    for place in range(PICKS):
        chosen = _first_best(ranked, allowed & (places == PICKS), at)
        places = tl.where(at == chosen, place, places)
    picked = places < PICKS
    if RENORMALIZE:
        scores /= tl.sum(tl.where(picked, scores, 0.0), 0) + 1e-20
    tl.store(picks + token * PICKS + places, at, picked)
    tl.store(weights + token * PICKS + places, scores * scale, picked)


@triton.jit(do_not_specialize=["count", "tokens"])
def group(picks, slots, members, totals, count, tokens, BLOCK: tl.constexpr):
    """Grid: slots. Lists those of the `count` picks whose expert lies in this slot."""
    slot, first, total = tl.program_id(0), 0, 0
    while first < count:
        at = first + tl.arange(0, BLOCK)
        mine = tl.load(slots + tl.load(picks + at, at < count, 0), at < count, -1) == slot
        tl.store(members + slot * tokens + total + tl.cumsum(mine.to(tl.int32), 0) - 1, at, mine)
        total += tl.sum(mine.to(tl.int32), 0)
        first += BLOCK
    tl.store(totals + slot, total)


@triton.jit(do_not_specialize=["count"])
def add_to_tokens(sums, tokens, total, count, width, BLOCK: tl.constexpr):
    """Grid: (tiles of columns, rows of `sums`). `tokens` has each row's token, and never falls.
    The program of a token's first row adds all its rows, so their order is fixed."""
    row = tl.program_id(1)
    token = tl.load(tokens + row)
    if tl.load(tokens + row - 1, row > 0, -1) == token:
        return
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(total + token * width + at, at < width, 0)
    while tl.load(tokens + row, row < count, -1) == token:
        values += tl.load(sums + row * width + at, at < width, 0)
        row += 1
    tl.store(total + token * width + at, values, at < width)
