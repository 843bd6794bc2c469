"""Rows by what they are for. This is the one place that chooses a format for new weights."""

from typing import Any, NamedTuple

import numpy as np

from hotcold.rows.base import Rows
from hotcold.rows.float16 import Float16
from hotcold.rows.rotated import Rotated


class Widths(NamedTuple):
    """How many rows have so many bits, in this order. Any others have 4.

    Each kind ends with a whole group, or with the matrix.
    """

    eight: int = 0
    six: int = 0
    five: int = 0


def exact_rows(matrix: np.ndarray) -> Rows:
    """At 16 bits, for weights that are never quantized."""
    return Float16.encode(matrix)


def quantized_rows(matrix: np.ndarray, widths: Widths, **options: Any) -> Rows:
    """The matrix may be one that gives only slices. `Rotated.encode` describes the options."""
    return Rotated.encode(matrix, widths.eight, six=widths.six, five=widths.five, **options)


def blank_exact(count: int, length: int) -> Rows:
    """With the sizes that `exact_rows` gives, and no memory behind them."""
    return Float16.blank(count, length)


def blank_quantized(count: int, length: int, widths: Widths) -> Rows:
    return Rotated.blank(count, length, wide=widths.eight, six=widths.six, five=widths.five)
