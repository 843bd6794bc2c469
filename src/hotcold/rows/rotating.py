"""Encodes a matrix as rotated rows."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hotcold.rows import trellis
from hotcold.rows.base import GROUP
from hotcold.rows.packing import pack
from hotcold.rows.plain import blocks, column_squares
from hotcold.rows.rotated import Rotated, between_groups
from hotcold.rows.widths import BITS, Widths
from hotcold.system.workers import for_each, thread_share

# In units of the RMS: the step of the 64 even levels that fit a Gaussian best, and the smaller one
# that suits the high 4 bits of rows whose low bits often go unread.
_STEP, _CLIPPED_STEP = 0.104, 0.096
_CLIP = 3.3  # of the RMS: a third less squared error at 4 bits, for a few times the tiny one at 8
# Elements that are rotated at a time for rows with feedback. Gathering any few rows of a transposed
# matrix reads nearly all of it.
SLAB = 1 << 25
_LEAST_ROWS = 64  # that are rotated at a time, so that a column gives a few whole cache lines
_FED_COLUMNS = 4096  # that a thread takes at a time


class Feedback(NamedTuple):
    """A row is encoded with `gains[row] @ (loadings.T @ errors)` added, where the errors are those
    of the rows in earlier groups. Both are (rows, factors)."""

    loadings: np.ndarray
    gains: np.ndarray


class _Kind(NamedTuple):
    """Stored rows that are encoded alike."""

    first: int
    end: int
    bits: int
    plane_start: int  # the first row with these bits
    clipped: bool


def rotate_and_round(
    matrix: np.ndarray,
    widths: Widths,
    *,
    order: np.ndarray | None = None,
    inputs: np.ndarray | None = None,
    sample: np.ndarray | None = None,
    clipped_from: int | None = None,
    feedback: Feedback | None = None,
) -> Rotated:
    """Encodes `matrix[order]`, with no copy of it, on the threads of `in_threads`.

    For `dot`, `inputs` is the RMS of what meets each column: more of it gives finer steps.
    Even rows from `clipped_from` on give up their largest values, which suits their high 4 bits.
    If the matrix is a slice of a table, `sample` has rows of the table that set the columns'
    scales for all of its slices.
    """
    count, length = matrix.shape
    ends = list(accumulate(widths))
    if ends[-1] != count or not between_groups(ends, count):
        raise ValueError(f"{count} rows cannot change their width at rows {ends}")
    columns = _column_scales(matrix if sample is None else sample, inputs)
    shapes = Rotated.shapes(count, length, widths.eight, widths.six, coded=widths[2:])
    tensors = {name: np.empty(shape, np.uint8) for name, shape in shapes.items() if shape[1:]}
    rows = Rotated.of_tensors(
        length, tensors | {"scales": np.empty(count, np.float32), "columns": columns}
    )
    order = np.arange(count) if order is None else order
    kinds = list(_kinds(ends, count if clipped_from is None else clipped_from))
    if feedback:
        _fill_in_turn(rows, kinds, np.asarray(matrix, np.float32), order, feedback)
    else:
        _fill(rows, kinds, matrix, order)
    return rows


def _kinds(ends: list[int], clipped_from: int) -> Iterator[_Kind]:
    for bits, (start, stop) in zip(BITS, pairwise([0, *ends]), strict=True):
        middle = start if bits in trellis.BITS else min(max(clipped_from, start), stop)
        yield _Kind(start, middle, bits, start, clipped=False)
        yield _Kind(middle, stop, bits, start, clipped=True)


def _fill(rows: Rotated, kinds: list[_Kind], matrix: np.ndarray, order: np.ndarray) -> None:
    """In the matrix's own order, since neighbours in a transposed one share their cache lines."""
    all_places, inverse = np.argsort(order), _inverse(rows.columns)

    def fill(block: slice) -> None:
        which, encoder = np.argsort(all_places[block]), trellis.Encoder()
        places = all_places[block][which]
        values = encoder.rotate(np.asarray(matrix[block], np.float32), which, inverse)
        for kind in kinds:
            first, end = np.searchsorted(places, (kind.first, kind.end))
            if first < end:
                _store(rows, kind, places[first:end], values[first:end], encoder)

    for_each(fill, blocks(rows.count, rows.length, _LEAST_ROWS))


def _fill_in_turn(
    rows: Rotated, kinds: list[_Kind], matrix: np.ndarray, order: np.ndarray, feedback: Feedback
) -> None:
    inverse = _inverse(rows.columns)
    owed = np.zeros((feedback.gains.shape[1], len(inverse)), np.float32)
    parts = [slice(first, first + _FED_COLUMNS) for first in range(0, len(inverse), _FED_COLUMNS)]

    def fill(kind: _Kind, first: int, wanted: np.ndarray) -> None:
        places, values = first + np.arange(len(wanted)), np.empty_like(wanted)
        gains, loadings = feedback.gains[places], feedback.loadings[places].T

        def leave_errors(own: slice) -> None:
            wanted[own] -= _store_and_decode(rows, kind, places[own], values[own])

        for_each(lambda c: np.add(wanted[:, c], gains @ owed[:, c], out=values[:, c]), parts)
        for_each(leave_errors, _shares(len(wanted)))
        for_each(lambda c: np.add(owed[:, c], loadings @ wanted[:, c], out=owed[:, c]), parts)

    step, rotator = GROUP * max(1, SLAB // (GROUP * len(inverse))), trellis.Encoder(thread_share())
    for kind in kinds:
        for first in range(kind.first, kind.end, step):
            slab = rotator.rotate(matrix, order[first : min(first + step, kind.end)], inverse)
            for at in range(0, len(slab), GROUP):
                fill(kind, first + at, slab[at : at + GROUP])
            del slab  # before the next is made


def _shares(count: int) -> list[slice]:
    """Of so many rows, one for each thread. A row's bytes do not depend on which it falls in."""
    step = -(-count // thread_share())
    return [slice(first, first + step) for first in range(0, count, step)]


def _store_and_decode(
    rows: Rotated, kind: _Kind, places: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Returns what has become of the values."""
    encoder, bits = trellis.Encoder(), kind.bits
    codes = _store(rows, kind, places, values, encoder)
    if bits in trellis.BITS:
        codes = encoder.codes(codes, bits, values.shape[1])
    centre = trellis.CENTRES.get(bits, 2 ** (bits - 1))
    return np.asarray((codes - np.float32(centre - 0.5)) * rows.scales[places, None])


def _store(
    rows: Rotated, kind: _Kind, places: np.ndarray, values: np.ndarray, encoder: trellis.Encoder
) -> np.ndarray:
    """Returns the codes of even rows, or the bytes of trellis rows. It may overwrite `values`."""
    bits, in_plane = kind.bits, places - kind.plane_start
    if bits in trellis.BITS:
        data, rows.scales[places] = encoder.encode(values, bits)
        rows.tensors()[f"trellis{bits}"][in_plane] = data
        return data
    codes, rows.scales[places] = _round(values, bits, kind.clipped)
    low = rows.data[rows.even :] if bits == 8 else rows.thin6
    low[in_plane] = pack(codes & (2 ** (bits - 4) - 1), bits - 4)
    rows.data[places] = pack(codes >> bits - 4, 4)
    return codes


def _inverse(columns: np.ndarray) -> np.ndarray:
    return np.asarray(np.divide(1, columns, out=np.zeros_like(columns), where=columns != 0))


def _column_scales(matrix: np.ndarray, inputs: np.ndarray | None) -> np.ndarray:
    """Padded. The matrix may be one that gives only slices."""
    count, length = matrix.shape
    sizes = np.zeros(Rotated.padded(length), np.float32)
    sizes[:length] = np.sqrt(column_squares(matrix) / count)
    if inputs is not None:  # this balance makes the products' squared error least
        sizes[:length] = np.sqrt(sizes[:length] / (inputs + 0.01 * inputs.mean() + 1e-20))
    return np.asarray(_signs(len(sizes)) * sizes)


@cache
def _signs(count: int) -> np.ndarray:
    """Random signs keep a row that resembles a Hadamard row from collapsing into one value."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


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
