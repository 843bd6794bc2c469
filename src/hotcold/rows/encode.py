"""Rows by what they are for. This is the one place that chooses a format for new weights."""

from typing import NamedTuple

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


def quantized_rows(
    matrix: np.ndarray,
    widths: Widths,
    *,
    inputs: np.ndarray | None = None,
    clipped_from: int | None = None,
    sizes: np.ndarray | None = None,
    feedback: np.ndarray | None = None,
) -> Rows:
    """The matrix may be one that gives only slices.

    For `dot`, `inputs` is the RMS of what meets each column: those that meet more get finer steps.
    Rows from `clipped_from` on give up their largest values, which suits their high 4 bits.
    `sizes` take the place of the columns' RMS, and so set the size of each one's error.
    With `feedback`, (count, count), row r also carries `feedback[r, s]` times the error of each
    row s of an earlier group.
    """
    return Rotated.encode(
        matrix,
        wide=widths.eight,
        six=widths.six,
        five=widths.five,
        inputs=inputs,
        clipped_from=clipped_from,
        sizes=sizes,
        feedback=feedback,
    )


def blank_exact(count: int, length: int) -> Rows:
    """With the sizes that `exact_rows` gives, and no memory behind them."""
    return Float16.blank(count, length)


def blank_quantized(count: int, length: int, widths: Widths) -> Rows:
    return Rotated.blank(count, length, wide=widths.eight, six=widths.six, five=widths.five)
