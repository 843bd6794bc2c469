"""The Mamba-2 recurrence, as `backends/reference_mamba.py` specifies it.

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
def _step(rate, least, most):
    """The softplus of `rate`, within limits. A `most` of 0 stands for none. NaN goes through."""
    small = tl.exp(-tl.abs(rate))
    # Steps of 0.001 are usual, and 1 + small would keep only four of their digits.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    step = tl.maximum(rate, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))
    step = tl.where(step < least, least, step)
    return tl.where((most > 0) & (step > most), most, step)


@triton.jit(do_not_specialize=["tokens"])
def scan(
    mixed, rates, rates_stride, table, step_bias, decay_scale, skip, states, out, tokens,
    least_step, most_step, SNAPSHOT: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr, STATE_SIZE: tl.constexpr, OUTPUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (heads, tokens, tiles of a head's rows). The program of a run's first token takes the
    whole run, with its rows of the matrix in its registers. `COLUMNS` is `STATE_SIZE`, padded."""
    VALUES: tl.constexpr = HEADS * HEAD_DIM
    KEYS: tl.constexpr = GROUPS * STATE_SIZE
    head, first = tl.program_id(0), tl.program_id(1)
    if tl.load(table + first * _COLUMNS + _FIRST) != first:
        return
    v, k = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    value_at, key_at = head * HEAD_DIM + v, VALUES + head // (HEADS // GROUPS) * STATE_SIZE + k
    cells = (v < HEAD_DIM)[:, None] & (k < STATE_SIZE)[None, :]
    states += value_at[:, None] * STATE_SIZE + k[None, :]
    before = tl.load(table + first * _COLUMNS + _BEFORE)
    matrix = tl.load(states + before * SNAPSHOT, cells & (before >= 0), 0)
    bias, scale = tl.load(step_bias + head), tl.load(decay_scale + head)
    token, run = first, first
    while run == first:
        row = mixed + token * (VALUES + 2 * KEYS)
        step = _step(tl.load(rates + token * rates_stride + head) + bias, least_step, most_step)
        value = tl.load(row + value_at, v < HEAD_DIM, 0)
        key = tl.load(row + key_at, k < STATE_SIZE, 0)
        matrix = matrix * tl.exp(scale * step) + (step * value)[:, None] * key[None, :]
        if OUTPUT:
            query = tl.load(row + KEYS + key_at, k < STATE_SIZE, 0)
            read = tl.sum(matrix * query[None, :], 1) + tl.load(skip + head) * value
            tl.store(out + token * VALUES + value_at, read, v < HEAD_DIM)
        after = tl.load(table + token * _COLUMNS + _AFTER)
        if after >= 0:
            tl.store(states + after * SNAPSHOT, matrix, cells)
        token += 1
        run = tl.load(table + token * _COLUMNS + _FIRST, token < tokens, -1)


@triton.jit
def _gated(values, gates, at, inside):
    gate = tl.load(gates + at, inside, 0)
    return tl.load(values + at, inside, 0) * gate * sigmoid(gate)


@triton.jit
def gated_norm(
    values, gates, gates_stride, weight, eps,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (groups, tokens). In place, and in blocks, since a group may have all the values."""
    start, token = tl.program_id(0) * SIZE, tl.program_id(1)
    values += token * GROUPS * SIZE + start
    gates += token * gates_stride + start
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        gated = _gated(values, gates, at, at < SIZE)
        squares += gated * gated
    gain = 1 / tl.sqrt(tl.sum(squares, 0) / SIZE + eps)
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        scales = gain * tl.load(weight + start + at, at < SIZE, 0)
        tl.store(values + at, _gated(values, gates, at, at < SIZE) * scales, at < SIZE)
