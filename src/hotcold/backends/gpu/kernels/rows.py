"""What all products share: reading stored rows, counting their bytes, and the rotation.

A pair is the two values in one byte of a 4-bit row, `RUN` columns apart. f16 is read likewise.
Kernels take a layout's `ends` one by one: `e8` to `e4` for even rows, and `t5` to `t3` for trellis
rows. Those of 2 bits end with `count`.
"""

import triton
import triton.language as tl

from hotcold.backends.gpu.kernels.rotated import extra_bits, levels
from hotcold.rows.stored import FORMATS

ENDS = ["e8", "e6", "e5", "e4", "t5", "t4", "t3"]
F16, Q4_0, Q4_0_T, ROTATED, MXFP4_T = (
    tl.constexpr(FORMATS[name].gpu_kernel)
    for name in ("f16", "q4_0", "q4_0_t", "rotated", "mxfp4_t")
)


@triton.jit
def columns_of(pairs, FORMAT: tl.constexpr):
    """The two columns of each pair."""
    RUN: tl.constexpr = 16 if FORMAT <= Q4_0 else 32
    low = pairs // RUN * (2 * RUN) + pairs % RUN
    return low, low + RUN


@triton.jit
def stored_bytes(rows, ends, row_bytes):
    return row_bytes + ((2 * row_bytes * extra_bits(rows, ends) + 255) >> 8) * 32


@triton.jit
def add_counts(counters, skipped, length, read):
    """`skipped` is in rows, and `read` in bytes. No other work waits for these."""
    tl.atomic_add(counters, skipped.to(tl.int64) * length, sem="relaxed")
    tl.atomic_add(counters + 1, read.to(tl.int64), sem="relaxed")


@triton.jit
def _doubled_fp4(codes):
    size = codes & 7
    whole = tl.where(size < 4, size, (2 + (size & 1)) << tl.maximum((size >> 1) - 1, 0))
    return tl.where(codes < 8, whole, -whole).to(tl.float32)


@triton.jit
def _halved(times):
    """2 to the power of minus `times`, built as a float's exponent."""
    return ((127 - tl.minimum(times.to(tl.int32), 126)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def tile(
    data, first, live, start, ends, PAIRS: tl.constexpr, FORMAT: tl.constexpr, SPAN: tl.constexpr
):
    """Both values of (rows, pairs) in float32, without the scales of rotated and MXFP4 rows.

    It has a row for each flag in `live`, from `first` on, and `SPAN` pairs from `start` on. Outside
    `live` rows and the `PAIRS` of a row, the values are finite and mean nothing.
    """
    if FORMAT == ROTATED:
        low, high = levels(data, first, live, start, ends, PAIRS, SPAN)
    else:
        rows, pairs = first + tl.arange(0, live.shape[0]), start + tl.arange(0, SPAN)
        low, high = _values(data, rows, live, pairs, ends[7], PAIRS, FORMAT)
    return low, high


@triton.jit
def _values(data, rows, live, pairs, count, PAIRS: tl.constexpr, FORMAT: tl.constexpr):
    mask = live[:, None] & (pairs < PAIRS)[None, :]
    row = rows.to(tl.int64)[:, None]
    first, second = columns_of(pairs[None, :], FORMAT)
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
        shifts = data + (row // 32 * 2 + count) * PAIRS  # likewise
        low = _doubled_fp4(codes & 15) * _halved(tl.load(shifts + first, mask, 0))
        high = _doubled_fp4(codes >> 4) * _halved(tl.load(shifts + second, mask, 0))
    return low, high


@triton.jit
def _signs(bits):
    """-1 where an odd number of the four low bits is set, else 1."""
    bits = bits ^ (bits >> 2)
    return (1 - 2 * ((bits ^ (bits >> 1)) & 1)).to(tl.float32)


@triton.jit
def hadamard(grid, left):
    """Of 256 values as 16 lines of 16. If only `left` remain, in blocks of 128 and then 64."""
    a, b = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    grid = tl.sum(grid[:, None, :] * _signs(a & b)[None, :, :], 2)
    lines = tl.where(left >= 256, 16, tl.where(a < left // 128 * 8, 8, 4))
    scale = tl.where(lines == 16, 0.0625, tl.where(lines == 8, 0.08838834764831845, 0.125))
    mix = tl.where(a // lines == b // lines, _signs(a & b & (lines - 1)) * scale, 0.0)
    # `mix` is symmetric. Triton would turn a sum over axis 1 into a product in TF32, of 10 bits.
    return tl.sum(mix[:, :, None] * grid[:, None, :], 0)
