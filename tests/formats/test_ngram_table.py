"""The rows of a table of n-grams, and the hashes that find them."""

import numpy as np
import pytest

from hotcold.errors import ModelError
from hotcold.formats import ngram_table
from hotcold.parts.common.ngrams import NGramTable

VALUES = np.random.default_rng(0).standard_normal((300, 160), np.float32) / 50
NUMBERS = np.arange(len(VALUES))


def stored(data, name="checked5", length=160):
    def read(tensor, numbers):
        return data[numbers]

    return ngram_table.StoredNGrams(length, data, format=name, tensor="t", path="m", read=read)


@pytest.mark.parametrize(("bits", "most"), [(5, 0.002), (6, 5e-4), (8, 3e-5), (16, 1e-7)])
@pytest.mark.parametrize("length", [160, 12])
def test_rows_come_back_within_their_rounding(bits, most, length):
    values, name = VALUES[:, :length].copy(), f"checked{bits}"
    values[3] = 0
    data = ngram_table.encode(name, values, NUMBERS)
    which = np.r_[NUMBERS[::-1], 3, 3]
    found = stored(data, name, length).decode(which)
    assert np.mean((found - values[which]) ** 2) < most * np.mean(values**2)
    assert not found[-1].any()


def test_the_layout_is_the_documented_one():
    codes = np.r_[31, np.arange(31)]
    (row,) = ngram_table.encode("checked5", (codes[None] - 15.5) / 4, np.array([6])).tolist()
    assert int.from_bytes(row[:20], "little") == sum(int(c) << 5 * i for i, c in enumerate(codes))
    assert bytes(row[20:24]) == np.float16(0.25).tobytes() + bytes(2)
    terms = [7, *(int.from_bytes(row[at : at + 4], "little") for at in range(0, 24, 4))]
    total = sum(term * 0x9E3779B97F4A7C15**power for power, term in enumerate(terms, 1))
    assert int.from_bytes(row[24:], "little") == total % 2**64 >> 32


def test_any_flipped_bit_and_a_blank_or_misplaced_row_are_found():
    data = ngram_table.encode("checked5", VALUES[:2], NUMBERS[:2])
    flips = np.packbits(np.eye(8 * data.shape[1], dtype=bool), axis=1)
    for row in (*(data[0] ^ flips), np.zeros_like(data[0]), data[1]):
        with pytest.raises(ModelError, match=r"m is damaged .*row 0 of 't'"):
            stored(row[None]).decode(np.array([0]))


def test_a_value_beyond_16_bits_is_refused():
    with pytest.raises(ModelError, match="too large"):
        ngram_table.encode("checked16", VALUES * 1e7, NUMBERS)


def test_an_ngram_reaches_back_to_neither_side_of_an_end_token():
    table = NGramTable((3, 5, 9), sizes=(101, 103), length=8, end_token=1)
    pair, triple = 4 * 3 ^ 6 * 5, 4 * 3 ^ 6 * 5 ^ 8 * 9
    assert table.numbers([4], [2, 8, 6]).tolist() == [[pair % 101, 101 + triple % 103]]
    assert np.array_equal(table.numbers([8, 1, 6, 4])[2:], table.numbers([6, 4]))
