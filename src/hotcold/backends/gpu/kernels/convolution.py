"""The short causal convolution that a recurrent mixer starts with.

`states` has a row for each snapshot: the heads' matrices, then the convolution's last inputs. For
each token, `table` gives the first token of its run, the snapshot that the run starts from, and
any snapshot to fill after it. -1 stands for none. A snapshot is never both read and filled.
"""

import triton
import triton.language as tl

from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.kernels.vectors import sigmoid

_COLUMNS, _FIRST, _BEFORE, _AFTER, _KEPT = map(
    tl.constexpr, (columns.COLUMNS, columns.FIRST, columns.BEFORE, columns.AFTER, columns.KEPT)
)


@triton.jit
def convolve(
    x, stride, rates, rates_stride, table, taps, bias, states, out, kept,
    CHANNELS: tl.constexpr, RATES: tl.constexpr, TAPS: tl.constexpr, MATRICES: tl.constexpr,
    BIASED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of channels, tokens). A token that may be run again leaves its inputs in
    `kept`. Unless it is `BIASED`, `bias` may be any array."""
    SNAPSHOT: tl.constexpr = MATRICES + (TAPS - 1) * CHANNELS
    token, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, table = at < CHANNELS, table + token * _COLUMNS
    first, before, after = (
        tl.load(table + _FIRST),
        tl.load(table + _BEFORE),
        tl.load(table + _AFTER),
    )
    history, sums = states + MATRICES + at, tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        source = token + tap - (TAPS - 1)
        inputs = tl.load(x + source * stride + at, inside & (source >= first), 0)
        earlier = history + before * SNAPSHOT + (token - first + tap) * CHANNELS
        inputs += tl.load(earlier, inside & (source < first) & (before >= 0), 0)
        sums += inputs * tl.load(taps + tap * CHANNELS + at, inside, 0)
        if tap > 0:
            tl.store(
                history + after * SNAPSHOT + (tap - 1) * CHANNELS, inputs, inside & (after >= 0)
            )
    if BIASED:
        sums += tl.load(bias + at, inside, 0)
    tl.store(out + token * CHANNELS + at, sums * sigmoid(sums), inside)
    row = tl.load(table + _KEPT)
    if row >= 0:
        copy = kept + row * (CHANNELS + RATES) + at
        tl.store(copy, tl.load(x + token * stride + at, inside, 0), inside)
        tl.store(
            copy + CHANNELS, tl.load(rates + token * rates_stride + at, at < RATES), at < RATES
        )
