"""Rows by what they are for. This is the one place that chooses a format for new weights."""

from typing import Any

import numpy as np

from hotcold.rows.base import GROUP, Rows
from hotcold.rows.float16 import Float16
from hotcold.rows.plain import blocks
from hotcold.rows.q8_row import Q8Row
from hotcold.rows.rotated import Rotated
from hotcold.rows.rotating import SLAB as SLAB
from hotcold.rows.rotating import Feedback as Feedback
from hotcold.rows.rotating import rotate_and_round
from hotcold.rows.widths import Widths
from hotcold.system.workers import for_each


def exact_rows(matrix: np.ndarray, order: np.ndarray | None = None) -> Rows:
    """`matrix[order]` at 16 bits, for weights that are never quantized. The matrix may be one that
    gives only slices."""
    count, length = matrix.shape
    places = np.arange(count) if order is None else np.argsort(order)
    data = np.empty(Float16.shapes(count, length)["rows"], np.uint8)

    def fill(block: slice) -> None:
        data[places[block]] = Float16.encode(matrix[block]).data

    for_each(fill, blocks(count, length, least=GROUP))
    return Float16(length, data)


def byte_rows(matrix: np.ndarray) -> Rows:
    """At 8 bits, for small matrices whose rows are never skipped."""
    return Q8Row.encode(matrix)


def quantized_rows(matrix: np.ndarray, widths: Widths, **options: Any) -> Rows:
    """The matrix may be one that gives only slices. `rotate_and_round` describes the options."""
    return rotate_and_round(matrix, widths, **options)


def blank_exact(count: int, length: int) -> Rows:
    """With the sizes that `exact_rows` gives, and no memory behind them."""
    return Float16.blank(count, length)


def blank_bytes(count: int, length: int) -> Rows:
    return Q8Row.blank(count, length)


def blank_quantized(length: int, widths: Widths) -> Rows:
    return Rotated.blank(sum(widths), length, wide=widths.eight, six=widths.six, coded=widths[2:])
