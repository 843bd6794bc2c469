"""Decodes rotated rows, four pairs at a time: a word of 32 bits from each run that they need.

`ends` has the number of rows up to the end of each kind, in the order of `Rotated`. Every kind
decodes to two words of bytes, which hold four pairs in order. A level is its byte less 127.5.
"""

import numpy as np
import triton
import triton.language as tl

from hotcold.rows.trellis import CENTRES, TABLES

_LOW = tl.constexpr(0x0F0F0F0F)  # the low nibble of each byte


def _table_words(bits: int) -> list[int]:
    """Room for four tables of four words. Each entry moves the centre half of the way to 128."""
    entries = np.resize(TABLES[bits], 64) + (128 - CENTRES[bits]) // 2
    assert entries.max() < 128, "`_look_up` needs the top bit clear"
    return list(map(int, entries.astype(np.uint8).view("<i4")))


_TABLES = tl.constexpr(tuple(word for bits in sorted(TABLES) for word in _table_words(bits)))


@triton.jit
def permute(first, second, selectors):
    """Four of the eight bytes of two words, by the four low nibbles of `selectors`. A nibble with
    its top bit set gives eight copies of its byte's top bit."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, selectors], tl.int32, True, 1
    )


@triton.jit
def _look_up(nibbles, flipped, AT: tl.constexpr):
    """Four entries of a table, which needs no memory. Each half gives 0 for the other's entries."""
    lower = permute(_TABLES[AT], _TABLES[AT + 1], nibbles)
    return lower + permute(_TABLES[AT + 2], _TABLES[AT + 3], flipped)


@triton.jit
def _codes(first, second, AT: tl.constexpr):
    """From the four low nibbles of each window."""
    return _look_up(first, first ^ 0x8888, AT) + _look_up(second, second ^ 0x8888, AT + 4)


@triton.jit
def _merged(mask, inside, outside):
    return outside ^ ((inside ^ outside) & mask)


@triton.jit
def _bits_from(here, after, shift):
    """Eight bits of each of four streams, from a bit of one run on into another."""
    return _merged((255 >> shift) * 0x01010101, here >> shift, after << (8 - shift))


@triton.jit
def _paired(low, high):
    return permute(low, high, 0x5140), permute(low, high, 0x7362)


@triton.jit
def _run(rows, run, mask, RUNS: tl.constexpr):
    """After its last run, a row starts again."""
    return tl.load(rows + tl.where(run < RUNS, run, 0) * 8, mask, 0)


@triton.jit
def _trellis(data, places, mask, words, BITS: tl.constexpr, RUNS: tl.constexpr):
    """The rows at `places` in a plane. A word's pairs are two steps of four streams."""
    rows, twos = data + places * (8 * RUNS) + words % 8, words // 8
    AT: tl.constexpr = 16 * (BITS - 2)
    if BITS == 5:
        run = twos // 4 * 5
        here, after = _run(rows, run, mask, RUNS), _run(rows, run + 5, mask, RUNS)
        second = _run(rows, run + 1 + twos % 4, mask, RUNS)
        first = _bits_from(here, after, twos % 4 * 2)
        first = _merged(_LOW, first, first << 3)
    else:
        run, shift = twos * BITS // 4, twos * (2 * BITS) % 8
        here, after = _run(rows, run, mask, RUNS), _run(rows, run + 1, mask, RUNS)
        if BITS == 4:
            first, second = here, _bits_from(here, after, 4)
        else:
            first = _bits_from(here, after, shift)
        if BITS == 3:
            second = _bits_from(here, after, shift + 2)
            first, second = _merged(_LOW, first, first << 1), _merged(_LOW, second >> 1, second)
    if BITS == 2:  # both steps have the same two windows, and tables of their own
        swapped = (first ^ (first >> 4)) & 0x00F000F0
        first ^= swapped ^ (swapped << 4)
        first, second = permute(first, 0, 0x20), permute(first, 0, 0x31)
        front, back = _paired(_codes(first, second, AT), _codes(first, second, AT + 8))
    else:
        front, back = _codes(first, second, AT), _codes(first >> 16, second >> 16, AT)
    return front, back


@triton.jit
def extra_bits(rows, ends):
    """How many bits each row has beyond 4."""
    even = tl.where(rows < ends[0], 4, (rows < ends[1]).to(tl.int32) + (rows < ends[2]))
    coded = (rows < ends[4]).to(tl.int32) + (rows < ends[5]) + (rows < ends[6]) - 2
    return tl.where(rows < ends[3], even, coded)


@triton.jit
def _low_start(rows, ends, PAIRS: tl.constexpr):
    """In runs. The low bits follow the even rows: those of 8-bit rows, then of 6 and of 5."""
    start = (ends[3] + tl.minimum(rows, ends[0])) * (PAIRS // 32)
    start += tl.maximum(tl.minimum(rows, ends[1]) - ends[0], 0) * ((PAIRS + 63) // 64)
    return start + tl.maximum(rows - ends[1], 0) * ((PAIRS + 127) // 128)


@triton.jit
def _even(data, rows, mask, words, ends, PAIRS: tl.constexpr):
    codes, bits = tl.load(data + rows * (PAIRS // 4) + words, mask, 0), extra_bits(rows, ends)
    bits = tl.maximum(bits, 0)
    place = words // 8 * 2 * bits
    runs = _low_start(rows, ends, PAIRS) + place // 8
    more = tl.load(data + runs * 8 + words % 8, mask & (bits > 0), 0) >> (place % 8)
    field, centring = ((1 << bits) - 1) * 0x01010101, (128 - (8 << bits)) * 0x01010101
    low = ((codes & _LOW) << bits) + (more & field) + centring
    return _paired(low, ((codes >> 4 & _LOW) << bits) + (more >> bits & field) + centring)


@triton.jit
def _in_order(a, b, c, d):
    """(rows, pairs), from a (rows, words) for each pair of a word."""
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (a.shape[0], 4 * a.shape[1]))


@triton.jit
def _levels(front, back, BYTE: tl.constexpr):
    """One value of each pair. A byte goes into the float 32768, since converting is far slower."""
    AT: tl.constexpr = 0x7404 + 16 * BYTE
    a, b = permute(front, 0x47000000, AT), permute(front, 0x47000000, AT + 32)
    c, d = permute(back, 0x47000000, AT), permute(back, 0x47000000, AT + 32)
    return _in_order(a, b, c, d).to(tl.float32, bitcast=True) - 32895.5


@triton.jit
def place_by_word(columns, padded):
    """x for `dot` is eight planes, each with one value for every word. Threads then load it as they
    load their words, and exchange nothing."""
    plane, word = columns // 32 % 2 * 4 + columns % 4, columns // 64 * 8 + columns % 32 // 4
    return plane * (padded // 8) + word


@triton.jit
def load_by_word(x, start, PAIRS: tl.constexpr, SPAN: tl.constexpr):
    """(1, pairs), from four such planes."""
    WORDS: tl.constexpr = PAIRS // 4
    words = start // 4 + tl.arange(0, SPAN // 4)[None, :]
    x, inside = x + words, words < WORDS
    a, b = tl.load(x, inside, 0), tl.load(x + WORDS, inside, 0)
    return _in_order(a, b, tl.load(x + 2 * WORDS, inside, 0), tl.load(x + 3 * WORDS, inside, 0))


@triton.jit
def levels(data, first, live, start, ends, PAIRS: tl.constexpr, SPAN: tl.constexpr):
    """As `rows.tile`. A tile seldom has two kinds of row, and branches around the others."""
    ROWS: tl.constexpr = live.shape[0]
    words = start // 4 + tl.arange(0, SPAN // 4)[None, :]
    rows = first + tl.arange(0, ROWS)[:, None]
    data, mask = data.to(tl.pointer_type(tl.int32)), live[:, None] & (words < PAIRS // 4)
    front = tl.zeros((ROWS, SPAN // 4), tl.int32)
    back = front
    if first < ends[3]:
        front, back = _even(data, rows, mask & (rows < ends[3]), words, ends, PAIRS)
    plane = _low_start(ends[2], ends, PAIRS)
    for kind in tl.static_range(4):
        begin, end = ends[3 + kind], ends[4 + kind]
        if tl.maximum(first, begin) < tl.minimum(first + ROWS, end):
            later = rows >= begin
            one, other = _trellis(
                data + plane * 8, rows - begin, mask & later & (rows < end), words,
                5 - kind, (PAIRS * (5 - kind) + 127) // 128,
            )  # fmt: skip
            front, back = tl.where(later, one, front), tl.where(later, other, back)
        plane += (end - begin) * ((PAIRS * (5 - kind) + 127) // 128)
    return _levels(front, back, 0), _levels(front, back, 1)
