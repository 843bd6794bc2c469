"""Encodes a matrix as rotated rows."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hotcold.rows import trellis
from hotcold.rows.base import GROUP
from hotcold.rows.hadamard import hadamard
from hotcold.rows.packing import pack, pad
from hotcold.rows.rotated import Rotated, between_groups
from hotcold.rows.widths import BITS, Widths

# In units of the RMS: the step of the 64 even levels that fit a Gaussian best, and the smaller one
# that suits the high 4 bits of rows whose low bits often go unread.
_STEP, _CLIPPED_STEP = 0.104, 0.096
_CLIP = 3.3  # of the RMS: a third less squared error at 4 bits, for a few times the tiny one at 8
_CHUNK = 1 << 18  # elements encoded at a time, to stay in the cache


class Feedback(NamedTuple):
    """A row is encoded with `gains[row] @ (loadings.T @ errors)` added, where the errors are those
    of the rows in earlier groups. Both are (rows, factors)."""

    loadings: np.ndarray
    gains: np.ndarray


def rotate_and_round(
    matrix: np.ndarray,
    widths: Widths,
    *,
    inputs: np.ndarray | None = None,
    sample: np.ndarray | None = None,
    clipped_from: int | None = None,
    feedback: Feedback | None = None,
    threads: int = 1,
) -> Rotated:
    """For `dot`, `inputs` is the RMS of what meets each column: more of it gives finer steps.

    Even rows from `clipped_from` on give up their largest values, which suits their high 4 bits.
    If the matrix is a slice of a table, `sample` has rows of the table that set the columns'
    scales for all of its slices.
    """
    count, length = matrix.shape
    ends = list(accumulate(widths))
    if ends[-1] != count or not between_groups(ends, count):
        raise ValueError(f"{count} rows cannot change their width at rows {ends}")
    step = max(1, _CHUNK // length) if feedback is None else GROUP
    columns = _column_scales(matrix if sample is None else sample, step, inputs)
    inverse = np.divide(1, columns, out=np.zeros_like(columns), where=columns != 0)
    shapes = Rotated.shapes(count, length, widths.eight, widths.six, coded=widths[2:])
    tensors = {name: np.empty(shape, np.uint8) for name, shape in shapes.items() if shape[1:]}
    rows = Rotated.of_tensors(
        length, tensors | {"scales": np.empty(count, np.float32), "columns": columns}
    )

    owed = np.zeros((feedback.gains.shape[1] if feedback else 0, len(columns)), np.float32)
    clipped_from = count if clipped_from is None else clipped_from
    encoder = trellis.Encoder(threads)
    for bits, (start, stop) in zip(BITS, pairwise([0, *ends]), strict=True):
        middle = min(max(clipped_from, start), stop)
        for first, end in pairwise([*range(start, middle, step), *range(middle, stop, step), stop]):
            span, places = slice(first, end), slice(first - start, end - start)
            values = hadamard(pad(matrix[span], 64) * inverse)
            if feedback:
                wanted, values = values, values + feedback.gains[span] @ owed
            if bits in trellis.BITS:
                data, rows.scales[span] = encoder.encode(values, bits)
                tensors[f"trellis{bits}"][places] = data
            else:
                codes, rows.scales[span] = _round(values, bits, clipped=first >= clipped_from)
                low = rows.data[rows.even :] if bits == 8 else rows.thin6
                low[places] = pack(codes & (2 ** (bits - 4) - 1), bits - 4)
                rows.data[span] = pack(codes >> bits - 4, 4)
            if feedback:
                if bits in trellis.BITS:
                    codes = encoder.codes(data, bits, len(columns))
                centre = trellis.CENTRES.get(bits, 2 ** (bits - 1))
                wanted -= (codes - np.float32(centre - 0.5)) * rows.scales[span, None]
                owed += feedback.loadings[span].T @ wanted
    return rows


def _column_scales(matrix: np.ndarray, step: int, inputs: np.ndarray | None) -> np.ndarray:
    """Padded. The matrix may be one that gives only slices."""
    count, length = matrix.shape
    parts = (pad(matrix[first : first + step], 64) for first in range(0, count, step))
    squares = sum(np.einsum("rc,rc->c", part, part, dtype=float) for part in parts)
    sizes = np.sqrt(squares / count).astype(np.float32)
    if inputs is not None:  # this balance makes the products' squared error least
        sizes[:length] = np.sqrt(sizes[:length] / (inputs + 0.01 * inputs.mean() + 1e-20))
    # Random signs keep a row that resembles a Hadamard row from collapsing into one value.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(sizes))
    return np.asarray(signs * sizes)


def _round(values: np.ndarray, bits: int, clipped: bool) -> tuple[np.ndarray, np.ndarray]:
    """Codes of 8 or 6 bits, and one scale a row. Unless clipped, 8-bit codes cover every value."""
    levels = 2**bits
    rms = np.sqrt(np.einsum("rc,rc->r", values, values) / values.shape[1])
    if bits == 6:
        scales = (_CLIPPED_STEP if clipped else _STEP) * rms
    else:
        peaks = np.abs(values).max(axis=1)
        scales = (np.minimum(peaks, _CLIP * rms) if clipped else peaks) / (levels / 2)
    values /= np.where(scales > 0, scales, 1)[:, None]
    values += levels / 2
    return np.clip(values, 0, levels - 1, out=values).astype(np.uint8), scales
