"""A table of n-grams in a packed file. Each row carries its scales and its own checksum.

Such a table has tens of gigabytes, and a token needs a few rows from anywhere in it. So one short
read gives a whole row, and nothing has to read the table before the model runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError, WeightsLost
from hotcold.rows.base import Rows
from hotcold.rows.widths import table_bits

BITS = {"checked5": 5, "checked6": 6, "checked8": 8, "checked16": 16}  # by the format's name
_GROUP = 32  # values that share a float16 scale
_RUN = 8  # codes that are packed into whole bytes together
_WORD = 4  # bytes, of the checksum and of what it sums
_BASE = np.uint64(0x9E3779B97F4A7C15)  # of the checksum's polynomial
_LARGEST_HALF = 65504

ReadRows = Callable[[str, np.ndarray], np.ndarray]  # a tensor's rows that have these numbers


def format_name(model_bits: float) -> str:
    return f"checked{16 if model_bits == 16 else table_bits(model_bits)}"


def row_bytes(name: str, length: int) -> int:
    """The codes, any scales, padding to whole words, and the checksum."""
    groups, bits = -(-length // _GROUP), BITS[name]
    size = groups * (_GROUP * bits // 8 + (0 if bits == 16 else 2))
    return size + -size % _WORD + _WORD


def all_bytes(config: ModelConfig, model_bits: float) -> int:
    """Of all of a model's tables."""
    tables = (layer.ngrams for layer in config.layer_specs if layer.ngrams)
    return sum(each.count * row_bytes(format_name(model_bits), each.length) for each in tables)


def encode(name: str, values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(rows, bytes) uint8, for the rows that have these numbers in their table."""
    (count, length), bits = values.shape, BITS[name]
    groups = np.zeros((count, -(-length // _GROUP), _GROUP), np.float32)
    groups.reshape(count, -1)[:, :length] = values
    peaks = np.abs(groups).max(axis=2)
    if not peaks.max(initial=0) <= _LARGEST_HALF:
        raise ModelError("a table of n-grams holds a value too large for 16 bits")
    if bits == 16:
        parts = [groups.astype("<f2")]
    else:
        middle = np.float32((2**bits - 1) / 2)
        scales = (peaks / middle).astype("<f2")
        steps = scales.astype(np.float32)[:, :, None]
        groups /= np.where(steps > 0, steps, 1)
        groups += middle + np.float32(0.5)  # the cast then rounds to the nearest level
        codes = np.clip(groups, 0, 2 * middle, out=groups).astype(np.uint8)
        parts = [_pack(codes, bits), scales]
    data = np.zeros((count, row_bytes(name, length)), np.uint8)
    body = np.hstack([part.reshape(count, -1).view(np.uint8) for part in parts])
    data[:, : body.shape[1]] = body
    data.view("<u4")[:, -1] = _checksums(data, numbers)
    return data


def decode(name: str, data: np.ndarray, length: int) -> np.ndarray:
    """(rows, length) float32."""
    count, groups, bits = len(data), -(-length // _GROUP), BITS[name]
    end = groups * _GROUP * bits // 8
    if bits == 16:
        return data[:, : 2 * length].copy().view("<f2").astype(np.float32)
    runs = np.zeros((count, end // bits, _RUN), np.uint8)
    runs[:, :, :bits] = data[:, :end].reshape(count, -1, bits)
    codes = runs.view("<u8") >> np.arange(0, _RUN * bits, bits, dtype=np.uint64)
    codes &= np.uint64(2**bits - 1)
    values = codes.astype(np.float32).reshape(count, groups, _GROUP)
    values -= np.float32((2**bits - 1) / 2)
    values *= data[:, end : end + 2 * groups].copy().view("<f2").astype(np.float32)[:, :, None]
    return np.ascontiguousarray(values.reshape(count, -1)[:, :length])


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredNGrams(Rows):
    """`data` is a view of the file, and only tells the table's size."""

    format: str
    tensor: str
    path: object  # of the file, for messages
    read: ReadRows = field(repr=False)

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        assert which is not None, "the whole table would not fit in memory"
        numbers, places = np.unique(which, return_inverse=True)
        data = self.read(self.tensor, numbers)
        if len(wrong := numbers[data.view("<u4")[:, -1] != _checksums(data, numbers)]):
            raise WeightsLost(
                f"{self.path} is damaged (the checksum of row {wrong[0]} of {self.tensor!r} is "
                "wrong): prepare it again"
            )
        return np.asarray(decode(self.format, data, self.length)[places])


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each run of 8 codes as `bits` bytes, the first code in the lowest bits."""
    runs = codes.reshape(-1, _RUN).view("<u8")
    # Neighbouring fields close ranks: pairs of bytes, then of pairs, then of halves.
    for size, low in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        lower = runs & np.uint64(low)
        runs = lower | (runs ^ lower) >> np.uint64(size - size * bits // 8)
    return np.ascontiguousarray(runs.view(np.uint8)[:, :bits])


def _checksums(data: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The high half of a polynomial, modulo 2^64, of a row's number plus 1 and its words. With the
    number, a row that is blank or out of place fails too. A library's hash would take a call for
    each of some hundred million rows."""
    words = data.view("<u4")[:, :-1]
    powers = np.cumprod(np.full(1 + words.shape[1], _BASE))
    sums = (numbers.astype(np.uint64) + np.uint64(1)) * powers[0] + words @ powers[1:]
    return np.asarray(sums >> np.uint64(32), np.uint32)
