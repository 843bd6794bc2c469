"""Row formats: a matrix stored so that each row can be read, or skipped, by itself."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import numpy as np

GROUP = 32  # rows whose int8 multipliers share a scale; rows of one width come in whole groups
# By bits, in units of the RMS: the step of the even levels that fit a Gaussian best.
_STEPS = {4: 0.335, 5: 0.188, 6: 0.104}
# The same for rows whose low bits often go unread: a smaller range suits their high 4 bits.
_CLIPPED_STEPS = {4: 0.335, 5: 0.182, 6: 0.096}
_CLIP = 3.3  # of the RMS: a third less squared error at 4 bits, for a few times the tiny one at 8
_CHUNK = 1 << 18  # elements encoded at a time, to stay in the cache
# Twice the value of each of MXFP4's 4-bit floats.
FP4_CODES = np.array([0, 1, 2, 3, 4, 6, 8, 12, -0.0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def _nothing() -> np.ndarray:
    return np.empty(0, np.float32)


def _no_rows() -> np.ndarray:
    return np.empty((0, 0), np.uint8)


@dataclass(frozen=True, eq=False)
class Rows:
    """A stored matrix of `count` rows of `length` values; docs/format.md has the layouts.

    Rotated rows have 8, 6, 5 and 4 bits, in that order. `data` has the high 4 bits of each, and
    then the low 4 of the 8-bit rows. The low bits of the others are in two thin planes.
    """

    format: str  # "f16", "q4_0", "q4_0_t", "mxfp4_t", "rotated"; or "plain", for the reference
    length: int
    data: np.ndarray  # (stored rows, bytes) uint8; for "plain", the matrix in any float type
    scales: np.ndarray = field(default_factory=_nothing)  # (count,), rotated only
    columns: np.ndarray = field(default_factory=_nothing)  # (padded length,), rotated and MXFP4
    thin6: np.ndarray = field(default_factory=_no_rows)  # (6-bit rows, bytes): their low 2 bits
    thin5: np.ndarray = field(default_factory=_no_rows)  # (5-bit rows, bytes): their low bit

    @property
    def count(self) -> int:
        if self.format == "q4_0_t":  # a group's scales take the room of four more rows
            return len(self.data) // (GROUP + 4) * GROUP
        if self.format == "mxfp4_t":  # and here of two
            return len(self.data) // (GROUP + 2) * GROUP
        return len(self.scales if self.format == "rotated" else self.data)

    @property
    def wide(self) -> int:
        """The number of leading rows that have 8 bits."""
        return len(self.data) - self.count if self.format == "rotated" else 0

    @property
    def six(self) -> int:
        return len(self.thin6)

    @property
    def five(self) -> int:
        return len(self.thin5)

    @property
    def refined(self) -> int:
        """The number of leading rows that have more than 4 bits."""
        return self.wide + self.six + self.five

    @property
    def nbytes(self) -> int:
        """Of all planes, without the scales."""
        return self.data.nbytes + self.thin6.nbytes + self.thin5.nbytes

    def bits(self) -> np.ndarray:
        """(count,): the width of each rotated row."""
        return np.repeat([8, 6, 5, 4], [self.wide, self.six, self.five, self.count - self.refined])

    def low_bytes(self) -> np.ndarray:
        """(refined,): the size of each row's low bits."""
        sizes = [plane.shape[1] for plane in (self.data, self.thin6, self.thin5)]
        return np.repeat(sizes, [self.wide, self.six, self.five])

    def take(self, which: np.ndarray) -> "Rows":
        """The rotated rows numbered in `which`, which rises, as a matrix of their own."""
        low8, low6, low5 = (plane[places] for _, plane, _, places in self._low_planes(which))
        data = np.concatenate([self.data[which], low8])
        return replace(self, data=data, scales=self.scales[which], thin6=low6, thin5=low5)

    def planes(self) -> tuple["Rows", "Rows"]:
        """The 8-bit rows as the sum of two 4-bit matrices: the high bits, then the low."""
        scales = self.scales[: self.wide]
        high = Rows(self.format, self.length, self.data[: self.wide], 16 * scales, self.columns)
        return high, replace(high, data=self.data[self.count :], scales=scales)

    def levels(self, which: np.ndarray) -> np.ndarray:
        """Rotated rows in units of their scales: +-0.5 to +-7.5, or to +-127.5 for 8 bits."""
        levels: np.ndarray = _unpack(self.data[which], 32) - np.float32(7.5)
        for bits, plane, chosen, places in self._low_planes(which):
            if len(places):
                low = self._low_levels(plane[places], bits)
                levels[chosen] = 2**bits * levels[chosen] + low
        return levels

    def low_levels(self) -> np.ndarray:
        """(refined, padded length): the part of `levels` that comes from the low bits."""
        planes = self._low_planes(np.arange(self.refined))
        parts = [self._low_levels(plane, bits) for bits, plane, _, _ in planes if len(plane)]
        return np.concatenate([np.empty((0, len(self.columns)), np.float32), *parts])

    def _low_planes(
        self, which: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """For each plane of low bits: its bits, itself, flags for the rows in `which` that it
        belongs to, and their places in it."""
        first = 0
        for bits, plane in ((4, self.data[self.count :]), (2, self.thin6), (1, self.thin5)):
            chosen = (first <= which) & (which < first + len(plane))
            yield bits, plane, chosen, which[chosen] - first
            first += len(plane)

    def _low_levels(self, plane: np.ndarray, bits: int) -> np.ndarray:
        middle = np.float32((2**bits - 1) / 2)
        levels: np.ndarray = _unpack(plane, 32, bits)[:, : len(self.columns)] - middle
        return levels

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        """The rows numbered in `which`, or all of them, as float32."""
        if self.format == "plain":
            return np.asarray(self.data if which is None else self.data[which], np.float32)
        which = np.arange(self.count) if which is None else which
        if self.format == "f16":
            values = self.data[which].view(np.float16).astype(np.float32)
        elif self.format == "q4_0":
            blocks = self.data[which].reshape(-1, 18)
            values = (_unpack(blocks[:, 2:], 16) - np.float32(8)) * blocks[:, :2].view(np.float16)
            values = values.reshape(len(which), -1)
        elif self.format == "q4_0_t":
            scales = self.data[self.count :].reshape(self.count // GROUP, -1).view(np.float16)
            values = _unpack(self.data[which], 32) - np.float32(8)
            values *= scales.astype(np.float32)[which // GROUP]
        elif self.format == "mxfp4_t":
            shifts = self.data[self.count :].reshape(self.count // GROUP, -1)
            scales = np.ldexp(self.columns, -shifts.astype(np.int32))
            values = FP4_CODES[_unpack(self.data[which], 32)] * scales[which // GROUP]
        else:
            values = hadamard(self.levels(which)) * self.scales[which, None] * self.columns
        return np.ascontiguousarray(values[:, : self.length])


def pad(matrix: np.ndarray, multiple: int, dtype: type = np.float32) -> np.ndarray:
    """A copy with zeros after each row, up to a multiple of columns."""
    count, length = matrix.shape
    padded: np.ndarray = np.zeros((count, length + -length % multiple), dtype)
    padded[:, :length] = matrix
    return padded


def hadamard(matrix: np.ndarray) -> np.ndarray:
    """Transforms each row in blocks of 256 while they fit, then 128, then 64. Its own inverse.

    A block is a small grid, multiplied by signs from both sides. Products so small wake no BLAS
    threads, and sums of stored levels are exact, so an embedding is the same in any batch.
    """
    count, length = matrix.shape
    out = np.empty_like(matrix)
    first = 0
    for size in (256, 128, 64):
        blocks = (length - first) // size
        span = slice(first, first + blocks * size)
        grids = matrix[:, span].reshape(count, blocks, size // 16, 16)
        mixed = sylvester(size // 16) @ grids @ sylvester(16)
        np.multiply(mixed.reshape(count, blocks * size), size**-0.5, out=out[:, span])
        first = span.stop
    return out


def block_sizes(length: int) -> list[int]:
    """Those of the transform, for a row padded from `length`."""
    whole, rest = divmod(length + -length % 64, 256)
    return [256] * whole + [size for size in (128, 64) if rest & size]


def plane_bytes(length: int, bits: int) -> int:
    """Of one rotated row's part in a plane of 4, 2 or 1 bits: whole runs of 32 bytes."""
    return 32 * -(-length * bits // 256)


def encode_f16(matrix: np.ndarray) -> Rows:
    return Rows("f16", matrix.shape[1], pad(matrix, 32, np.float16).view(np.uint8))


def transpose_q4_0(rows: Rows) -> Rows:
    """The same values with a row for each column, so that an input can skip its weights."""
    count, groups = rows.count, rows.length // GROUP
    padded = count + -count % 64
    data = np.empty((groups * (GROUP + 4), padded // 2), np.uint8)
    nibbles = data[: rows.length].reshape(groups, 2, 16, padded // 2)
    scales = data[rows.length :].reshape(groups, -1).view(np.uint16)
    for first in range(0, padded, 64):  # 64 source rows fill 32 bytes of each new one
        blocks = np.zeros((64, groups, 18), np.uint8)
        blocks[: count - first] = rows.data[first : first + 64].reshape(-1, groups, 18)
        scales[:, first : first + 64] = blocks.view(np.uint16)[:, :, 0].T
        low, high = blocks[:32, :, 2:], blocks[32:, :, 2:]
        for half, pairs in enumerate((low & 15 | high * np.uint8(16), low >> 4 | high & 240)):
            nibbles[:, half, :, first // 2 : first // 2 + 32] = pairs.transpose(1, 2, 0)
    return Rows("q4_0_t", count, data)


def encode_rotated(
    matrix: np.ndarray,
    wide: int,
    inputs: np.ndarray | None = None,
    clipped_from: int | None = None,
    sizes: np.ndarray | None = None,
    feedback: np.ndarray | None = None,
    *,
    six: int = 0,
    five: int = 0,
) -> Rows:
    """Our own format: `wide` rows of 8 bits, `six` of 6, `five` of 5, and the others of 4.

    Each kind must end with a whole group, or with the matrix.
    For `dot`, `inputs` is the RMS of what meets each column: those that meet more get finer steps.
    Rows from `clipped_from` on give up their largest values, which suits their high 4 bits.
    `sizes` take the place of the columns' RMS, and so set the size of each one's error.
    With `feedback`, (count, count), row r also carries `feedback[r, s]` times the error of each
    row s of an earlier group.
    """
    count, length = matrix.shape
    ends = [wide, wide + six, wide + six + five]
    if any(end != count and (end > count or end % GROUP) for end in ends):
        raise ValueError(f"{count} rows cannot change their width at rows {ends}")
    step = max(1, _CHUNK // length) if feedback is None else GROUP
    sizes = _column_sizes(matrix, step) if sizes is None else pad(sizes[None], 64)[0]
    # Random signs keep a row that resembles a Hadamard row from collapsing into one value.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(sizes))
    if inputs is not None:  # this balance makes the products' squared error least
        sizes[:length] = np.sqrt(sizes[:length] / (inputs + 0.01 * inputs.mean() + 1e-20))
    columns = signs * sizes
    inverse = np.divide(1, columns, out=np.zeros_like(columns), where=columns != 0)

    data = np.empty((count + wide, len(columns) // 2), np.uint8)
    thin6 = np.empty((six, plane_bytes(length, 2)), np.uint8)
    thin5 = np.empty((five, plane_bytes(length, 1)), np.uint8)
    scales = np.empty(count, np.float32)
    errors = np.empty((0 if feedback is None else count, len(columns)), np.float32)
    clipped_from = count if clipped_from is None else clipped_from
    low_planes = {8: data[count:], 6: thin6, 5: thin5}
    for bits, start, stop in zip((8, 6, 5, 4), [0, *ends], [*ends, count], strict=True):
        middle = min(max(clipped_from, start), stop)
        cuts = [*range(start, middle, step), *range(middle, stop, step), stop]
        for first, end in pairwise(cuts):
            rows = slice(first, end)
            values = hadamard(pad(matrix[rows], 64) * inverse)
            if feedback is not None:
                errors[rows] = values
                values += feedback[rows, :first] @ errors[:first]
            codes, scales[rows] = _round(values, bits, clipped=first >= clipped_from)
            if feedback is not None:
                errors[rows] -= (codes - np.float32(2**bits - 1) / 2) * scales[rows, None]
            if low := bits - 4:
                low_planes[bits][first - start : end - start] = _pack(codes & (2**low - 1), low)
                codes >>= low
            data[rows] = _pack(codes, 4)
    return Rows("rotated", length, data, scales, columns, thin6, thin5)


def _column_sizes(matrix: np.ndarray, step: int) -> np.ndarray:
    """The RMS of each, padded. The matrix may be one that gives only slices."""
    parts = (pad(matrix[first : first + step], 64) for first in range(0, matrix.shape[0], step))
    return np.asarray(np.sqrt(sum(np.einsum("rc,rc->c", p, p) for p in parts) / matrix.shape[0]))


def _round(values: np.ndarray, bits: int, clipped: bool) -> tuple[np.ndarray, np.ndarray]:
    """Codes of `bits`, and one scale a row. Unless clipped, 8-bit codes cover every value."""
    levels = 2**bits
    rms = np.sqrt(np.einsum("rc,rc->r", values, values) / values.shape[1])
    if bits < 8:
        scales = (_CLIPPED_STEPS if clipped else _STEPS)[bits] * rms
    else:
        peaks = np.abs(values).max(axis=1)
        scales = (np.minimum(peaks, _CLIP * rms) if clipped else peaks) / (levels / 2)
    values /= np.where(scales > 0, scales, 1)[:, None]
    values += levels / 2
    return np.clip(values, 0, levels - 1, out=values).astype(np.uint8), scales


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `_unpack`, for runs of 32 bytes."""
    fields = 8 // bits
    if codes.shape[1] % (32 * fields):
        codes = pad(codes, 32 * fields, np.uint8)
    runs = codes.reshape(len(codes), -1, fields, 32)
    packed: np.ndarray = runs[:, :, 0]
    for index in range(1, fields):  # NumPy multiplies bytes faster than it shifts them
        packed = packed | runs[:, :, index] * np.uint8(1 << bits * index)
    return packed.reshape(len(codes), -1)


def _unpack(data: np.ndarray, run: int, bits: int = 4) -> np.ndarray:
    """Each `run` bytes hold that many columns in their lowest bits, the next above them, and on."""
    count, size = data.shape
    runs = data.reshape(count, size // run, run)
    fields = [runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.concatenate(fields, axis=2).reshape(count, len(fields) * size)


@cache
def sylvester(size: int) -> np.ndarray:
    index = np.arange(size)
    odd = np.bitwise_count(index[:, None] & index) % 2
    return np.asarray(np.where(odd, -1, 1), np.float32)
