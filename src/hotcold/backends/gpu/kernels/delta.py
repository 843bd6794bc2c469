"""The gated delta rule, as `backends/reference_delta.py` specifies it.

`convolution.py` describes `states` and `table`.
"""

import triton
import triton.language as tl

from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.kernels.vectors import sigmoid

_COLUMNS, _FIRST, _BEFORE, _AFTER = map(
    tl.constexpr, (columns.COLUMNS, columns.FIRST, columns.BEFORE, columns.AFTER)
)


@triton.jit
def _unit(x):
    return x / tl.sqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit(do_not_specialize=["tokens"])
def recur(
    mixed, x, stride, rates, rates_stride, table, decay_bias, decay_scale, norm, states, out,
    tokens, eps, SNAPSHOT: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, OUTPUT: tl.constexpr,
    SIGMOID_GATES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Grid: (value heads, tokens). The program of a run's first token takes the whole run, with
    the head's matrix in its registers. `KEYS` and `VALUES` are the sizes, padded."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head, first = tl.program_id(0), tl.program_id(1)
    if tl.load(table + first * _COLUMNS + _FIRST) != first:
        return
    k, v = tl.arange(0, KEYS), tl.arange(0, VALUES)
    cells = (k < KEY_DIM)[:, None] & (v < VALUE_DIM)[None, :]
    states += (head * KEY_DIM + k[:, None]) * VALUE_DIM + v[None, :]
    before = tl.load(table + first * _COLUMNS + _BEFORE)
    matrix = tl.load(states + before * SNAPSHOT, cells & (before >= 0), 0)
    token, run, own = first, first, head // (HEADS // KEY_HEADS) * KEY_DIM + k
    while run == first:
        row, mine = mixed + token * CHANNELS, rates + token * rates_stride + head
        key = _unit(tl.load(row + KEY_HEADS * KEY_DIM + own, k < KEY_DIM, 0))[:, None]
        value = tl.load(row + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + v, v < VALUE_DIM, 0)
        rate = tl.load(mine + HEADS) + tl.load(decay_bias + head)
        small = tl.exp(-tl.abs(rate))  # below, its logarithm would round to 0
        softplus = tl.maximum(rate, 0.0) + tl.where(small < 1e-3, small, tl.log(1 + small))
        matrix *= tl.exp(tl.load(decay_scale + head) * softplus)
        matrix += key * ((value - tl.sum(key * matrix, 0)) * sigmoid(tl.load(mine)))[None, :]
        if OUTPUT:
            query = _unit(tl.load(row + own, k < KEY_DIM, 0)) * KEY_DIM**-0.5
            read = tl.sum(query[:, None] * matrix, 0)
            read /= tl.sqrt(tl.sum(read * read, 0) / VALUE_DIM + eps)
            gate = tl.load(x + token * stride + CHANNELS + head * VALUE_DIM + v, v < VALUE_DIM, 0)
            gate = sigmoid(gate) if SIGMOID_GATES else gate * sigmoid(gate)
            read *= tl.load(norm + v, v < VALUE_DIM, 0) * gate
            tl.store(out + (token * HEADS + head) * VALUE_DIM + v, read, v < VALUE_DIM)
        after = tl.load(table + token * _COLUMNS + _AFTER)
        if after >= 0:
            tl.store(states + after * SNAPSHOT, matrix, cells)
        token += 1
        run = tl.load(table + token * _COLUMNS + _FIRST, token < tokens, -1)
