"""Row formats: a matrix stored so that each row can be read, or skipped, by itself."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

GROUP = 32  # rows whose int8 multipliers share a scale; 8-bit rows come in whole groups
_STEP = 0.335  # of the RMS: the 16 even levels that fit a Gaussian best
_CLIP = 3.3  # of the RMS: a third less squared error at 4 bits, for a few times the tiny one at 8
_CHUNK = 1 << 18  # elements encoded at a time, to stay in the cache


def _nothing() -> np.ndarray:
    return np.empty(0, np.float32)


@dataclass(frozen=True, eq=False)
class Rows:
    """A stored matrix of `count` rows of `length` values; docs/format.md has the layouts."""

    format: str  # "f16", "q4_0", "q4_0_t" or "rotated"; or "plain", for the reference backend
    length: int
    data: np.ndarray  # (stored rows, bytes) uint8; for "plain", the matrix in any float type
    scales: np.ndarray = field(default_factory=_nothing)  # (count,), rotated only
    columns: np.ndarray = field(default_factory=_nothing)  # (padded length,), rotated only

    @property
    def count(self) -> int:
        if self.format == "q4_0_t":  # a group's scales take the room of four more rows
            return len(self.data) // (GROUP + 4) * GROUP
        return len(self.scales if self.format == "rotated" else self.data)

    @property
    def wide(self) -> int:
        """The number of leading rows that have 8 bits."""
        return len(self.data) - self.count if self.format == "rotated" else 0

    def planes(self) -> tuple["Rows", "Rows"]:
        """The 8-bit rows as the sum of two 4-bit matrices: the high bits, then the low."""
        scales = self.scales[: self.wide]
        high = replace(self, data=self.data[: self.wide], scales=16 * scales)
        return high, replace(self, data=self.data[self.count :], scales=scales)

    def levels(self, which: np.ndarray) -> np.ndarray:
        """Rotated rows in units of their scales: +-0.5 to +-7.5, or to +-127.5 for 8 bits."""
        levels: np.ndarray = _unpack(self.data[which], 32) - np.float32(7.5)
        wide = which < self.wide
        levels[wide] = 16 * levels[wide] + _unpack(self.data[self.count + which[wide]], 32) - 7.5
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
) -> Rows:
    """Our own format: the first `wide` rows get 8 bits and the others 4.

    For `dot`, `inputs` is the RMS of what meets each column: those that meet more get finer steps.
    8-bit rows from `clipped_from` on give up their largest values, which suits their high 4 bits.
    `sizes` take the place of the columns' RMS, and so set the size of each one's error.
    With `feedback`, (count, count), row r also carries `feedback[r, s]` times the error of each
    row s of an earlier group.
    """
    count, length = matrix.shape
    step = max(1, _CHUNK // length) if feedback is None else GROUP
    sizes = _column_sizes(matrix, step) if sizes is None else pad(sizes[None], 64)[0]
    # Random signs keep a row that resembles a Hadamard row from collapsing into one value.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(sizes))
    if inputs is not None:  # this balance makes the products' squared error least
        sizes[:length] = np.sqrt(sizes[:length] / (inputs + 0.01 * inputs.mean() + 1e-20))
    columns = signs * sizes
    inverse = np.divide(1, columns, out=np.zeros_like(columns), where=columns != 0)

    data = np.empty((count + wide, len(columns) // 2), np.uint8)
    scales = np.empty(count, np.float32)
    errors = np.empty((0 if feedback is None else count, len(columns)), np.float32)
    whole = wide if clipped_from is None else min(wide, clipped_from)
    parts = (0, whole, 256, 0), (whole, wide, 256, _CLIP), (wide, count, 16, 0)
    for start, stop, levels, clip in parts:
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            values = hadamard(pad(matrix[rows], 64) * inverse)
            if feedback is not None:
                errors[rows] = values
                values += feedback[rows, :first] @ errors[:first]
            codes, scales[rows] = _round(values, levels, clip)
            if feedback is not None:
                errors[rows] -= (codes - np.float32(levels - 1) / 2) * scales[rows, None]
            if levels == 256:
                data[count:][rows] = _pack(codes & 15)
                codes >>= 4
            data[rows] = _pack(codes)
    return Rows("rotated", length, data, scales, columns)


def _column_sizes(matrix: np.ndarray, step: int) -> np.ndarray:
    """The RMS of each, padded. The matrix may be one that gives only slices."""
    parts = (pad(matrix[first : first + step], 64) for first in range(0, matrix.shape[0], step))
    return np.asarray(np.sqrt(sum(np.einsum("rc,rc->c", p, p) for p in parts) / matrix.shape[0]))


def _round(values: np.ndarray, levels: int, clip: float) -> tuple[np.ndarray, np.ndarray]:
    """Codes below `levels`, and one scale a row. 8-bit codes cover `clip` RMS, or for 0, all."""
    rms = np.sqrt(np.einsum("rc,rc->r", values, values) / values.shape[1])
    if levels == 16:
        scales = _STEP * rms
    else:
        peaks = np.abs(values).max(axis=1)
        scales = (np.minimum(peaks, clip * rms) if clip else peaks) / (levels / 2)
    values /= np.where(scales > 0, scales, 1)[:, None]
    values += levels / 2
    return np.clip(values, 0, levels - 1, out=values).astype(np.uint8), scales


def _pack(nibbles: np.ndarray) -> np.ndarray:
    halves = nibbles.reshape(len(nibbles), -1, 2, 32)
    packed: np.ndarray = halves[:, :, 0] | halves[:, :, 1] * np.uint8(16)
    return packed.reshape(len(nibbles), -1)


def _unpack(data: np.ndarray, run: int) -> np.ndarray:
    """Each `run` bytes hold that many columns in their low nibbles, and the next in their high."""
    count, size = data.shape
    runs = data.reshape(count, size // run, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2).reshape(count, 2 * size)


@cache
def sylvester(size: int) -> np.ndarray:
    index = np.arange(size)
    odd = np.bitwise_count(index[:, None] & index) % 2
    return np.asarray(np.where(odd, -1, 1), np.float32)
